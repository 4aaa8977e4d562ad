; launch(x, y, z, stream, *arguments) as a Python builtin. One function serves every kernel, which its `self` describes:
; a pair of a function that raises a failure, and bytes laid out as %kernel.

; Function, scratch bytes, work, arguments, the most programs of a brief launch, and whether each argument is a float.
%kernel = type { ptr, i64, i64, i64, i64, [0 x i8] }

define ptr @tegula_launch(ptr %self, ptr %objects, i64 %given) nounwind {
entry:
  %described = call ptr @PyTuple_GetItem(ptr %self, i64 1)
  %kernel = call ptr @PyBytes_AsString(ptr %described)
  %fields = load { ptr, i64, i64, i64, i64 }, ptr %kernel, align 1
  %function = extractvalue { ptr, i64, i64, i64, i64 } %fields, 0
  %scratch = extractvalue { ptr, i64, i64, i64, i64 } %fields, 1
  %work = extractvalue { ptr, i64, i64, i64, i64 } %fields, 2
  %count = extractvalue { ptr, i64, i64, i64, i64 } %fields, 3
  %most.brief = extractvalue { ptr, i64, i64, i64, i64 } %fields, 4
  %words = add i64 %count, 3
  %block = alloca i64, i64 %words, align 16
  %failure.at = getelementptr i32, ptr %block, i64 3
  %program.at = getelementptr i64, ptr %block, i64 2
  %expected = add i64 %count, 4
  %matches = icmp eq i64 %given, %expected
  br i1 %matches, label %side, label %raise
side:
  %axis = phi i64 [ 0, %entry ], [ %next.axis, %side ]
  %so.far = phi i64 [ 1, %entry ], [ %programs, %side ]
  %side.at = getelementptr ptr, ptr %objects, i64 %axis
  %side.object = load ptr, ptr %side.at
  %side.wide = call i64 @PyLong_AsUnsignedLongLongMask(ptr %side.object)
  %programs = mul i64 %so.far, %side.wide
  %side.narrow = trunc i64 %side.wide to i32
  %grid.at = getelementptr i32, ptr %block, i64 %axis
  store i32 %side.narrow, ptr %grid.at
  %next.axis = add i64 %axis, 1
  %sides.done = icmp eq i64 %next.axis, 3
  br i1 %sides.done, label %argument, label %side
argument:
  %index = phi i64 [ 0, %side ], [ %next, %integer ], [ %next, %real ]
  %arguments.done = icmp eq i64 %index, %count
  br i1 %arguments.done, label %check, label %convert
convert:
  %next = add i64 %index, 1
  %object.at = getelementptr [4 x ptr], ptr %objects, i64 1, i64 %index
  %object = load ptr, ptr %object.at
  %slot = getelementptr [3 x i64], ptr %block, i64 1, i64 %index
  %kind.at = getelementptr %kernel, ptr %kernel, i64 0, i32 5, i64 %index
  %kind = load i8, ptr %kind.at
  %is.real = icmp ne i8 %kind, 0
  br i1 %is.real, label %real, label %integer
integer:
  %bits = call i64 @PyLong_AsUnsignedLongLongMask(ptr %object)
  store i64 %bits, ptr %slot
  br label %argument
real:
  %number = call double @PyFloat_AsDouble(ptr %object)
  store double %number, ptr %slot
  br label %argument
check:
  %error = call ptr @PyErr_Occurred()
  %clean = icmp eq ptr %error, null
  br i1 %clean, label %run, label %refuse
refuse:
  ret ptr null
run:
  store i32 0, ptr %failure.at
  store i64 0, ptr %program.at
  %is.brief = icmp ule i64 %programs, %most.brief
  br i1 %is.brief, label %brief, label %long
brief:
  ; Releasing the GIL would take about as long as the grid does.
  call void @tegula_run(ptr %function, ptr %block, i64 %scratch, i64 %work)
  br label %ran
long:
  %state = call ptr @PyEval_SaveThread()
  call void @tegula_run(ptr %function, ptr %block, i64 %scratch, i64 %work)
  call void @PyEval_RestoreThread(ptr %state)
  br label %ran
ran:
  %failure = load i32, ptr %failure.at
  %succeeded = icmp eq i32 %failure, 0
  br i1 %succeeded, label %done, label %failed
failed:
  %pending = call ptr @PyErr_Occurred()
  %interrupted = icmp ne ptr %pending, null
  br i1 %interrupted, label %refuse, label %raise
done:
  %true = call ptr @PyBool_FromLong(i64 1)
  ret ptr %true
raise:
  ; The function takes the block's first bytes, or none if the arguments were miscounted.
  %length = phi i64 [ 0, %entry ], [ 24, %failed ]
  %report = call ptr @PyTuple_GetItem(ptr %self, i64 0)
  %header = call ptr @PyBytes_FromStringAndSize(ptr %block, i64 %length)
  %raised = call ptr @PyObject_CallOneArg(ptr %report, ptr %header)
  call void @Py_DecRef(ptr %header)
  ret ptr %raised
}

; Runs Python's signal handlers, and tells whether one raised. Its exception stays set.
define i32 @tegula_handle_signals() nounwind {
  %state = call i32 @PyGILState_Ensure()
  %raised = call i32 @PyErr_CheckSignals()
  call void @PyGILState_Release(i32 %state)
  ret i32 %raised
}

declare ptr @PyBool_FromLong(i64)
declare ptr @PyBytes_AsString(ptr)
declare ptr @PyBytes_FromStringAndSize(ptr, i64)
declare i32 @PyErr_CheckSignals()
declare ptr @PyErr_Occurred()
declare void @PyEval_RestoreThread(ptr)
declare ptr @PyEval_SaveThread()
declare double @PyFloat_AsDouble(ptr)
declare i32 @PyGILState_Ensure()
declare void @PyGILState_Release(i32)
declare i64 @PyLong_AsUnsignedLongLongMask(ptr)
declare ptr @PyObject_CallOneArg(ptr, ptr)
declare ptr @PyTuple_GetItem(ptr, i64)
declare void @Py_DecRef(ptr)
