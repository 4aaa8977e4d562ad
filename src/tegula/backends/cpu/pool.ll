; The thread pool. abi.py gives its interface.
;
; Each thread has a share of consecutive programs, the same on every launch, so it finds their data in its own cache.
; It takes that in shrinking runs, and then helps with the others' shares. The caller always takes the first program
; that is left, so a program may wait for any earlier one.
; The caller works too, and waits only for workers that have joined, so a late or dead worker never blocks it.

; Kernel, block, scratch bytes, programs, threads, a counter for each share, a crew (waiting.ll) if programs may wait,
; and how many of OpenMP's and the crew's threads are at work.
%job = type { ptr, ptr, i64, i64, i64, ptr, ptr, i32 }

@tegula_threads = global i32 1
; GOMP_parallel and omp_get_thread_num, to run on a framework's threads, and omp_get_max_threads, to follow its setting.
@tegula_openmp = global ptr null
@tegula_openmp_number = global ptr null
@tegula_openmp_threads = global ptr null

@once = internal global i32 0 ; 1 while the key is being made, 2 afterwards
@key = internal global i64 0
@process = internal global i32 0 ; the one that the workers belong to
@busy = internal global i32 0
@workers = internal global i32 0
@mutex = internal global [128 x i8] zeroinitializer, align 64
@wake = internal global [128 x i8] zeroinitializer, align 64
@generation = internal global i32 0, align 64
@current = internal global ptr null
@joined = internal global i32 0

define void @tegula_run(ptr %kernel, ptr %block, i64 %scratch, i64 %work) nounwind {
entry:
  %sides = load <3 x i32>, ptr %block, align 4
  %wide = zext <3 x i32> %sides to <3 x i64>
  %programs = call i64 @llvm.vector.reduce.mul.v3i64(<3 x i64> %wide)
  %several = icmp ugt i64 %programs, 1
  br i1 %several, label %classify, label %alone
classify:
  %waits = icmp slt i64 %work, 0
  br i1 %waits, label %waiting, label %weigh
waiting:
  %cooperative = icmp eq i64 %work, -2
  call void @run_waiting(ptr %kernel, ptr %block, i64 %scratch, i64 %programs, i1 %cooperative)
  ret void
weigh:
  %counted = call i64 @llvm.umin.i64(i64 %programs, i64 1048576)
  %total = mul i64 %counted, %work
  ; A thread is worth its start for some microseconds of work.
  %worthwhile = lshr i64 %total, 18
  %useful = call i64 @llvm.umin.i64(i64 %worthwhile, i64 %programs)
  %small = icmp ult i64 %useful, 2
  br i1 %small, label %alone, label %ask
ask:
  %allowed = call i32 @tegula_thread_count()
  %single = icmp slt i32 %allowed, 2
  br i1 %single, label %alone, label %share
alone:
  call void @run_range(ptr %kernel, ptr %block, i64 %scratch, i64 0, i64 %programs, ptr null)
  ret void
share:
  call void @run_shared(ptr %kernel, ptr %block, i64 %scratch, i64 %programs, i32 %allowed, i64 %useful, ptr null, i64 0)
  ret void
}

; Runs the grid on as many threads as are allowed and useful, and on `hired` more of the crew's.
define internal void @run_shared(
    ptr %kernel, ptr %block, i64 %scratch, i64 %programs, i32 %allowed, i64 %useful, ptr %crew, i64 %hired) nounwind {
entry:
  %job = alloca %job, align 64
  %allowed.wide = sext i32 %allowed to i64
  %fewer = call i64 @llvm.smin.i64(i64 %allowed.wide, i64 %useful)
  %threads = call i64 @llvm.smax.i64(i64 %fewer, i64 1)
  %with.kernel = insertvalue %job zeroinitializer, ptr %kernel, 0
  %with.block = insertvalue %job %with.kernel, ptr %block, 1
  %with.scratch = insertvalue %job %with.block, i64 %scratch, 2
  %with.programs = insertvalue %job %with.scratch, i64 %programs, 3
  %with.threads = insertvalue %job %with.programs, i64 %threads, 4
  %bytes = shl i64 %threads, 6
  %counters = alloca i8, i64 %bytes, align 64
  call void @llvm.memset.p0.i64(ptr %counters, i8 0, i64 %bytes, i1 false)
  %with.counters = insertvalue %job %with.threads, ptr %counters, 5
  %whole = insertvalue %job %with.counters, ptr %crew, 6
  store %job %whole, ptr %job
  %hires = icmp ne i64 %hired, 0
  br i1 %hires, label %hire, label %choose
hire:
  call void @hire(ptr %job, ptr %crew, i64 %hired, i1 true)
  br label %choose
choose:
  %single = icmp eq i64 %threads, 1
  br i1 %single, label %alone, label %together
alone:
  call void @drain(ptr %job, i64 0)
  br label %finish
together:
  %openmp = load ptr, ptr @tegula_openmp
  %own = icmp eq ptr %openmp, null
  br i1 %own, label %pool, label %borrow
borrow:
  ; Always the whole team: OpenMP would end the threads that a smaller one leaves out.
  call void %openmp(ptr @drain_for_openmp, ptr %job, i32 %allowed, i32 0)
  br label %finish
pool:
  %team = trunc i64 %threads to i32
  call void @run_on_workers(ptr %job, i32 %team)
  br label %finish
finish:
  %active = getelementptr %job, ptr %job, i64 0, i32 7
  call void @await(ptr %active, ptr %block)
  ret void
}

define i32 @tegula_thread_count() nounwind noinline {
entry:
  %ask = load ptr, ptr @tegula_openmp_threads
  %fixed = icmp eq ptr %ask, null
  br i1 %fixed, label %set, label %follow
set:
  %threads = load i32, ptr @tegula_threads
  ret i32 %threads
follow:
  %theirs = call i32 %ask()
  ret i32 %theirs
}

define internal i64 @scratch_key() nounwind {
entry:
  br label %check
check:
  %state = load atomic i32, ptr @once acquire, align 4
  %ready = icmp eq i32 %state, 2
  br i1 %ready, label %find, label %contend
contend:
  %attempt = cmpxchg ptr @once, i32 0, i32 1 acquire monotonic
  %won = extractvalue { i32, i1 } %attempt, 1
  br i1 %won, label %create, label %check
create:
  call i32 @pthread_key_create(ptr @key, ptr @free)
  store atomic i32 2, ptr @once release, align 4
  br label %find
find:
  %key = load i64, ptr @key
  ret i64 %key
}

; Each thread keeps one scratch area, which grows and is freed with the thread. It starts with its size, and with the
; job that the thread is running.
define internal void @run_range(ptr %kernel, ptr %block, i64 %bytes, i64 %first, i64 %last, ptr %job) nounwind {
entry:
  %key = call i64 @scratch_key()
  %old = call ptr @pthread_getspecific(i64 %key)
  %absent = icmp eq ptr %old, null
  br i1 %absent, label %grow, label %measure
measure:
  %size = load i64, ptr %old
  %fits = icmp uge i64 %size, %bytes
  br i1 %fits, label %run, label %grow
grow:
  %padded = add i64 %bytes, 127
  %rounded = and i64 %padded, -64
  %new = call ptr @aligned_alloc(i64 64, i64 %rounded)
  %failed = icmp eq ptr %new, null
  br i1 %failed, label %fail, label %keep
fail:
  %failure = getelementptr i32, ptr %block, i64 3
  store i32 -1, ptr %failure
  ret void
keep:
  call void @free(ptr %old)
  store i64 %bytes, ptr %new
  call i32 @pthread_setspecific(i64 %key, ptr %new)
  br label %run
run:
  %area = phi ptr [ %old, %measure ], [ %new, %keep ]
  %scratch = getelementptr i8, ptr %area, i64 64
  %job.at = getelementptr ptr, ptr %area, i64 1
  store ptr %job, ptr %job.at
  call void %kernel(ptr %block, i64 %first, i64 %last, ptr %scratch)
  store ptr null, ptr %job.at
  ret void
}

; Takes runs from the thread's own share, and then from every share in order, until none is left or the launch fails.
define internal void @drain(ptr %job, i64 %number) nounwind {
entry:
  %fields = load %job, ptr %job
  %kernel = extractvalue %job %fields, 0
  %block = extractvalue %job %fields, 1
  %scratch = extractvalue %job %fields, 2
  %programs = extractvalue %job %fields, 3
  %threads = extractvalue %job %fields, 4
  %counters = extractvalue %job %fields, 5
  %crew = extractvalue %job %fields, 6
  %waits = icmp ne ptr %crew, null
  %home = urem i64 %number, %threads
  %even = udiv i64 %programs, %threads
  %odd = urem i64 %programs, %threads
  %finest = lshr i64 %even, 7
  %least = call i64 @llvm.umax.i64(i64 %finest, i64 1)
  br label %visit
visit:
  %share = phi i64 [ %home, %entry ], [ %following, %advance ]
  %following = phi i64 [ 0, %entry ], [ %later, %advance ]
  %counter = getelementptr [8 x i64], ptr %counters, i64 %share
  %before = mul i64 %share, %even
  %extras = call i64 @llvm.umin.i64(i64 %share, i64 %odd)
  %start = add i64 %before, %extras
  %longer = icmp ult i64 %share, %odd
  %extra = zext i1 %longer to i64
  %size = add i64 %even, %extra
  br label %take
take:
  %taken = load atomic i64, ptr %counter monotonic, align 8
  %left = sub i64 %size, %taken
  %drained = icmp eq i64 %left, 0
  br i1 %drained, label %advance, label %proceed
proceed:
  br i1 %waits, label %poll, label %check
poll:
  ; The kernel counts its work afresh in each run, so runs of one short program would never come to a poll.
  call i32 @tegula_poll(ptr %block, i32 0)
  br label %check
check:
  %failure.at = getelementptr i32, ptr %block, i64 3
  %failure = load atomic i32, ptr %failure.at monotonic, align 4
  %failed = icmp ne i32 %failure, 0
  br i1 %failed, label %done, label %claim
claim:
  %quarter = lshr i64 %left, 2
  %some = call i64 @llvm.umax.i64(i64 %quarter, i64 %least)
  %most = call i64 @llvm.umin.i64(i64 %some, i64 %left)
  ; A program that waits must not hold up others that were taken with it.
  %count = select i1 %waits, i64 1, i64 %most
  %more = add i64 %taken, %count
  %attempt = cmpxchg ptr %counter, i64 %taken, i64 %more monotonic monotonic
  %won = extractvalue { i64, i1 } %attempt, 1
  br i1 %won, label %claimed, label %take
claimed:
  br i1 %waits, label %report, label %run
report:
  atomicrmw add ptr %crew, i64 1 monotonic
  %stalled.since = getelementptr i64, ptr %crew, i64 2
  store atomic i64 0, ptr %stalled.since monotonic, align 8
  br label %run
run:
  %first = add i64 %start, %taken
  %last = add i64 %start, %more
  call void @run_range(ptr %kernel, ptr %block, i64 %scratch, i64 %first, i64 %last, ptr %job)
  br label %take
advance:
  %later = add i64 %following, 1
  %finished = icmp eq i64 %following, %threads
  br i1 %finished, label %done, label %visit
done:
  ret void
}

define internal void @drain_for_openmp(ptr %job) nounwind {
entry:
  %active = getelementptr %job, ptr %job, i64 0, i32 7
  %ask = load ptr, ptr @tegula_openmp_number
  %number = call i32 %ask()
  %calls = icmp eq i32 %number, 0
  br i1 %calls, label %caller, label %helper
caller:
  call void @drain(ptr %job, i64 0)
  ; It waits here, since nothing could interrupt it at OpenMP's barrier.
  %block.at = getelementptr %job, ptr %job, i64 0, i32 1
  %block = load ptr, ptr %block.at
  call void @await(ptr %active, ptr %block)
  ret void
helper:
  %wide = zext i32 %number to i64
  atomicrmw add ptr %active, i32 1 seq_cst
  call void @drain(ptr %job, i64 %wide)
  atomicrmw sub ptr %active, i32 1 seq_cst
  ret void
}

define internal void @run_on_workers(ptr %job, i32 %team) nounwind {
entry:
  %thread = alloca i64
  ; A forked child has none of its parent's workers, whatever state they left behind.
  %process = call i32 @getpid()
  %previous = atomicrmw xchg ptr @process, i32 %process seq_cst
  %same = icmp eq i32 %previous, %process
  br i1 %same, label %acquire, label %reset
reset:
  store i32 0, ptr @workers
  store atomic i32 0, ptr @joined seq_cst, align 4
  store atomic ptr null, ptr @current seq_cst, align 8
  call i32 @pthread_mutex_init(ptr @mutex, ptr null)
  call i32 @pthread_cond_init(ptr @wake, ptr null)
  store atomic i32 %process, ptr @busy seq_cst, align 4
  br label %count
acquire:
  ; The pool is free when @busy holds minus this process's number, which no state left by another process can.
  %idle = sub i32 0, %process
  %attempt = cmpxchg ptr @busy, i32 %idle, i32 %process seq_cst monotonic
  %won = extractvalue { i32, i1 } %attempt, 1
  br i1 %won, label %count, label %alone
alone:
  call void @drain(ptr %job, i64 0)
  ret void
count:
  %workers = load i32, ptr @workers
  %number = add i32 %workers, 1
  %enough = icmp sge i32 %number, %team
  br i1 %enough, label %announce, label %start
start:
  %argument = inttoptr i32 %number to ptr
  %status = call i32 @pthread_create(ptr %thread, ptr null, ptr @worker, ptr %argument)
  %started = icmp eq i32 %status, 0
  br i1 %started, label %record, label %announce
record:
  store i32 %number, ptr @workers
  br label %count
announce:
  store atomic ptr %job, ptr @current seq_cst, align 8
  call i32 @pthread_mutex_lock(ptr @mutex)
  atomicrmw add ptr @generation, i32 1 seq_cst
  call i32 @pthread_mutex_unlock(ptr @mutex)
  call i32 @pthread_cond_broadcast(ptr @wake)
  call void @drain(ptr %job, i64 0)
  store atomic ptr null, ptr @current seq_cst, align 8
  %block.at = getelementptr %job, ptr %job, i64 0, i32 1
  %block = load ptr, ptr %block.at
  call void @await(ptr @joined, ptr %block)
  %free = sub i32 0, %process
  store atomic i32 %free, ptr @busy seq_cst, align 4
  ret void
}

define internal ptr @worker(ptr %argument) nounwind {
entry:
  %number = ptrtoint ptr %argument to i64
  br label %join
join:
  %seen = load atomic i32, ptr @generation seq_cst, align 4
  atomicrmw add ptr @joined, i32 1 seq_cst
  %job = load atomic ptr, ptr @current seq_cst, align 8
  %over = icmp eq ptr %job, null
  br i1 %over, label %leave, label %consider
consider:
  %threads.at = getelementptr %job, ptr %job, i64 0, i32 4
  %threads = load i64, ptr %threads.at
  %wanted = icmp ult i64 %number, %threads
  br i1 %wanted, label %work, label %leave
work:
  call void @drain(ptr %job, i64 %number)
  br label %leave
leave:
  atomicrmw sub ptr @joined, i32 1 seq_cst
  br label %spin
spin:
  ; Launches come in bursts, so it stays awake for some tens of microseconds, giving way to any other thread.
  %turns = phi i32 [ 0, %leave ], [ %turn, %pause ]
  %now = load atomic i32, ptr @generation seq_cst, align 4
  %news = icmp ne i32 %now, %seen
  br i1 %news, label %join, label %pause
pause:
  call i32 @sched_yield()
  %turn = add i32 %turns, 1
  %tired = icmp eq i32 %turn, 200
  br i1 %tired, label %lock, label %spin
lock:
  call i32 @pthread_mutex_lock(ptr @mutex)
  br label %doze
doze:
  %later = load atomic i32, ptr @generation seq_cst, align 4
  %woken = icmp ne i32 %later, %seen
  br i1 %woken, label %unlock, label %sleep
sleep:
  call i32 @pthread_cond_wait(ptr @wake, ptr @mutex)
  br label %doze
unlock:
  call i32 @pthread_mutex_unlock(ptr @mutex)
  br label %join
}

declare ptr @aligned_alloc(i64, i64)
declare void @free(ptr)
declare i32 @getpid()
declare i32 @sched_yield()
declare i32 @pthread_create(ptr, ptr, ptr, ptr)
declare i32 @pthread_key_create(ptr, ptr)
declare ptr @pthread_getspecific(i64)
declare i32 @pthread_setspecific(i64, ptr)
declare i32 @pthread_mutex_init(ptr, ptr)
declare i32 @pthread_mutex_lock(ptr)
declare i32 @pthread_mutex_unlock(ptr)
declare i32 @pthread_cond_init(ptr, ptr)
declare i32 @pthread_cond_wait(ptr, ptr)
declare i32 @pthread_cond_broadcast(ptr)
declare i64 @llvm.vector.reduce.mul.v3i64(<3 x i64>)
declare void @llvm.memset.p0.i64(ptr, i8, i64, i1)
declare i64 @llvm.smax.i64(i64, i64)
declare i64 @llvm.smin.i64(i64, i64)
declare i64 @llvm.umin.i64(i64, i64)
declare i64 @llvm.umax.i64(i64, i64)
