; The part of the thread pool that serves long and waiting programs. It is joined to pool.ll.
;
; A program keeps its thread to its end, so one that waits for a later program needs more threads than there are cores.
; A *crew* hires those for one launch: all at once for a cooperative grid, and otherwise whenever the grid stalls.

%crew = type { i64, i64, i64, [128 x i8] } ; programs started, threads hired, when the stall began, a mutex

; A function that says whether to stop the launch, and the one thread that may call it.
@tegula_interrupted = global ptr null
@tegula_interruptible_thread = global ptr null
@last_asked = internal global i64 0

define i32 @tegula_poll(ptr %block, i32 %waiting) nounwind {
entry:
  %failure.at = getelementptr i32, ptr %block, i64 3
  %before = load atomic i32, ptr %failure.at monotonic, align 4
  %failed = icmp ne i32 %before, 0
  br i1 %failed, label %done, label %running
running:
  %busy = icmp eq i32 %waiting, 0
  br i1 %busy, label %ask, label %give.way
give.way:
  call void @relieve_stall()
  call i32 @sched_yield()
  br label %ask
ask:
  call void @ask_whether_to_stop(ptr %failure.at)
  br label %done
done:
  %after = load atomic i32, ptr %failure.at monotonic, align 4
  ret i32 %after
}

; Asks ten times a second at most, since Python must take the GIL to answer.
define internal void @ask_whether_to_stop(ptr %failure.at) nounwind {
entry:
  %self = call ptr @pthread_self()
  %chosen = load ptr, ptr @tegula_interruptible_thread
  %may = icmp eq ptr %self, %chosen
  br i1 %may, label %time, label %done
time:
  %now = call i64 @microseconds()
  %last = load i64, ptr @last_asked
  %elapsed = sub i64 %now, %last
  %due = icmp uge i64 %elapsed, 100000
  br i1 %due, label %ask, label %done
ask:
  store i64 %now, ptr @last_asked
  ; A signal handler may launch a kernel of its own, which must not get the scratch area that is in use.
  %key = call i64 @scratch_key()
  %area = call ptr @pthread_getspecific(i64 %key)
  call i32 @pthread_setspecific(i64 %key, ptr null)
  %interrupted = load ptr, ptr @tegula_interrupted
  %answer = call i32 %interrupted()
  %other = call ptr @pthread_getspecific(i64 %key)
  call void @free(ptr %other)
  call i32 @pthread_setspecific(i64 %key, ptr %area)
  %goes.on = icmp eq i32 %answer, 0
  br i1 %goes.on, label %done, label %stop
stop:
  store atomic i32 -2, ptr %failure.at monotonic, align 4
  br label %done
done:
  ret void
}

; Waits until no thread is left in a count. The caller may be told to stop the launch meanwhile.
define internal void @await(ptr %count, ptr %block) nounwind {
entry:
  br label %check
check:
  %turns = phi i64 [ 0, %entry ], [ %turn, %spin ], [ %turn, %give.way ]
  %inside = load atomic i32, ptr %count seq_cst, align 4
  %finished = icmp eq i32 %inside, 0
  br i1 %finished, label %done, label %spin
spin:
  %turn = add i64 %turns, 1
  %early = icmp ult i64 %turn, 2000
  br i1 %early, label %check, label %give.way
give.way:
  call i32 @sched_yield()
  call i32 @tegula_poll(ptr %block, i32 0)
  br label %check
done:
  ret void
}

; Doubles the job's threads if no program has started for a millisecond for each thread that it has.
define internal void @relieve_stall() nounwind {
entry:
  %key = call i64 @scratch_key()
  %area = call ptr @pthread_getspecific(i64 %key)
  %foreign = icmp eq ptr %area, null
  br i1 %foreign, label %done, label %find
find:
  %job.at = getelementptr ptr, ptr %area, i64 1
  %job = load ptr, ptr %job.at
  %alone = icmp eq ptr %job, null
  br i1 %alone, label %done, label %read
read:
  %fields = load %job, ptr %job
  %programs = extractvalue %job %fields, 3
  %team = extractvalue %job %fields, 4
  %crew = extractvalue %job %fields, 6
  %fixed = icmp eq ptr %crew, null
  br i1 %fixed, label %done, label %time
time:
  %hired.at = getelementptr %crew, ptr %crew, i64 0, i32 1
  %since.at = getelementptr %crew, ptr %crew, i64 0, i32 2
  %now = call i64 @microseconds()
  %marking = cmpxchg ptr %since.at, i64 0, i64 %now monotonic monotonic
  %since = extractvalue { i64, i1 } %marking, 0
  %begins = extractvalue { i64, i1 } %marking, 1
  br i1 %begins, label %done, label %measure
measure:
  %hired = load atomic i64, ptr %hired.at monotonic, align 8
  %threads = add i64 %team, %hired
  %patience = mul i64 %threads, 1000
  %elapsed = sub i64 %now, %since
  %stalled = icmp sgt i64 %elapsed, %patience
  br i1 %stalled, label %contend, label %done
contend:
  %attempt = cmpxchg ptr %since.at, i64 %since, i64 %now monotonic monotonic
  %won = extractvalue { i64, i1 } %attempt, 1
  br i1 %won, label %grow, label %done
grow:
  %started = load atomic i64, ptr %crew monotonic, align 8
  %left = sub i64 %programs, %started
  %room = sub i64 8192, %hired
  %useful = call i64 @llvm.smin.i64(i64 %threads, i64 %left)
  %count = call i64 @llvm.smin.i64(i64 %useful, i64 %room)
  call void @hire(ptr %job, ptr %crew, i64 %count, i1 false)
  br label %done
done:
  ret void
}

; Starts threads for the job, and fails it if one that is needed cannot start. None takes a program until all exist.
define internal void @hire(ptr %job, ptr %crew, i64 %count, i1 %needed) nounwind {
entry:
  %thread = alloca ptr
  %attributes = alloca [128 x i8], align 16
  %active = getelementptr %job, ptr %job, i64 0, i32 7
  %hired = getelementptr %crew, ptr %crew, i64 0, i32 1
  %gate = getelementptr %crew, ptr %crew, i64 0, i32 3
  call i32 @pthread_attr_init(ptr %attributes)
  call i32 @pthread_attr_setstacksize(ptr %attributes, i64 1048576)
  call i32 @pthread_mutex_lock(ptr %gate)
  br label %check
check:
  %made = phi i64 [ 0, %entry ], [ %more, %record ]
  %enough = icmp sge i64 %made, %count
  br i1 %enough, label %open, label %start
start:
  %status = call i32 @pthread_create(ptr %thread, ptr %attributes, ptr @hired_thread, ptr %job)
  %started = icmp eq i32 %status, 0
  br i1 %started, label %record, label %refused
record:
  %handle = load ptr, ptr %thread
  call i32 @pthread_detach(ptr %handle)
  atomicrmw add ptr %active, i32 1 seq_cst
  atomicrmw add ptr %hired, i64 1 monotonic
  %more = add i64 %made, 1
  br label %check
refused:
  br i1 %needed, label %fail, label %open
fail:
  %block.at = getelementptr %job, ptr %job, i64 0, i32 1
  %block = load ptr, ptr %block.at
  %failure.at = getelementptr i32, ptr %block, i64 3
  cmpxchg ptr %failure.at, i32 0, i32 -3 monotonic monotonic
  br label %open
open:
  call i32 @pthread_mutex_unlock(ptr %gate)
  call i32 @pthread_attr_destroy(ptr %attributes)
  ret void
}

define internal ptr @hired_thread(ptr %job) nounwind {
  %crew.at = getelementptr %job, ptr %job, i64 0, i32 6
  %crew = load ptr, ptr %crew.at
  %gate = getelementptr %crew, ptr %crew, i64 0, i32 3
  call i32 @pthread_mutex_lock(ptr %gate)
  call i32 @pthread_mutex_unlock(ptr %gate)
  call void @drain(ptr %job, i64 0)
  %active = getelementptr %job, ptr %job, i64 0, i32 7
  atomicrmw sub ptr %active, i32 1 seq_cst
  ret ptr null
}

; Runs a grid whose programs may wait for each other.
define internal void @run_waiting(ptr %kernel, ptr %block, i64 %scratch, i64 %programs, i1 %cooperative) nounwind {
entry:
  %crew = alloca %crew, align 64
  store %crew zeroinitializer, ptr %crew
  %gate = getelementptr %crew, ptr %crew, i64 0, i32 3
  call i32 @pthread_mutex_init(ptr %gate, ptr null)
  br i1 %cooperative, label %check, label %on.demand
on.demand:
  %allowed = call i32 @tegula_thread_count()
  call void @run_shared(ptr %kernel, ptr %block, i64 %scratch, i64 %programs, i32 %allowed, i64 %programs, ptr %crew, i64 0)
  ret void
check:
  %fits = icmp ule i64 %programs, 8192
  br i1 %fits, label %at.once, label %refuse
at.once:
  %others = sub i64 %programs, 1
  call void @run_shared(ptr %kernel, ptr %block, i64 %scratch, i64 %programs, i32 1, i64 1, ptr %crew, i64 %others)
  ret void
refuse:
  %failure.at = getelementptr i32, ptr %block, i64 3
  store i32 -3, ptr %failure.at
  ret void
}

; The real-time clock, since it alone has the same number on every system.
define internal i64 @microseconds() nounwind {
  %time = alloca { i64, i64 }
  call i32 @clock_gettime(i32 0, ptr %time)
  %parts = load { i64, i64 }, ptr %time
  %seconds = extractvalue { i64, i64 } %parts, 0
  %nanoseconds = extractvalue { i64, i64 } %parts, 1
  %whole = mul i64 %seconds, 1000000
  %fraction = udiv i64 %nanoseconds, 1000
  %sum = add i64 %whole, %fraction
  ret i64 %sum
}

declare i32 @clock_gettime(i32, ptr)
declare i32 @pthread_attr_destroy(ptr)
declare i32 @pthread_attr_init(ptr)
declare i32 @pthread_attr_setstacksize(ptr, i64)
declare i32 @pthread_detach(ptr)
declare ptr @pthread_self()
