import ctypes
import math
import struct
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
from cuda.bindings import driver as real

from tegula.backends.artifact import Guard, TensorMap
from tegula.driver import Stream, parameters
from tegula.driver.cuda import description, launcher
from tegula.errors import LaunchError
from tests.driver.recorder import Recorder, artifact
from tests.emulator.driver import EARLY, LaunchAttribute, LaunchConfig
from tests.emulator.tensor_maps import ADDRESS_OFFSET

POINTER, ROWS = ("argument", 0), ("argument", 1)
ALIGNED = Guard(("eq", ("and", POINTER, 15), 0), "the array is aligned")
MATRIX = TensorMap("bf16", POINTER, (64, ROWS), (128,), (64, 8), 128)


@pytest.fixture
def gpu():
    return Recorder()


@pytest.mark.parametrize(
    "kind, value, expected",
    [
        ("*f32", 2**47 + 4, struct.pack("Q", 2**47 + 4)),
        ("i1", True, b"\1"),
        ("i8", -2, b"\xfe"),
        ("u32", 2**32 - 1, b"\xff" * 4),
        ("i64", -(2**40), struct.pack("q", -(2**40))),
        ("u64", 2**64 - 1, b"\xff" * 8),
        ("i64", -1, b"\xff" * 8),
        ("f8e4", 1.0, b"\x38"),
        ("f16", 1.5, struct.pack("e", 1.5)),
        ("f16", 1e9, struct.pack("e", math.inf)),
        ("bf16", -2.5, b"\x20\xc0"),
        ("f32", 3, struct.pack("f", 3)),
        ("f32", 0.1, struct.pack("f", 0.1)),
        ("f32", -1e300, struct.pack("f", -math.inf)),
        ("f64", 0.1, struct.pack("d", 0.1)),
    ],
)
def test_each_type_reaches_the_kernel_as_its_bytes(gpu, kind, value, expected):
    assert gpu.load(artifact("u8", kind, threads=256, shared_bytes=100_000))(2, 70_000, 3, 0, 7, value) is True
    assert gpu.launches == [(420_000, 256, 100_000, [b"\7", expected, *(struct.pack("i", n) for n in (2, 70_000, 3))])]


@pytest.mark.parametrize("kind, value", [("i32", 2**31), ("i32", 1.5), ("*f32", -1), ("f32", [1]), ("bf16", None)])
def test_a_value_that_does_not_fit_is_named(gpu, kind, value):
    with pytest.raises(LaunchError, match=f"'argument1' was compiled as .?{kind[1:]}"):
        gpu.load(artifact("i32", kind))(1, 1, 1, 0, 0, value)
    assert not gpu.launches


@pytest.mark.parametrize("resources", [{}, {"cluster": 2, "persistent": True, "early": True}, {"cooperative": True}])
def test_python_tells_the_driver_just_what_native_code_does(gpu, resources):
    kinds = "*bf16", "i32", "f32", "i1", "u64", "bf16"
    loaded = gpu.load(artifact(*kinds, guards=(ALIGNED,), tensor_maps=(MATRIX, MATRIX), shared_bytes=64, **resources))
    stream, others = Stream(gpu), (10, 0.1, True, 2**64 - 1, -2.5)
    for launch in loaded.launch_in_python, loaded.native:
        assert launch(1, 2, 3, stream.handle, 2**40, *others) is True
        assert gpu.driver.latest_stream == stream.handle
        assert launch(1, 2, 3, 0, 258, *others) is False
        with pytest.raises(LaunchError, match="has more than"):
            launch(2**30, 2**30, 2**30, 0, 256, *others)
    stream.synchronize()
    first, second = gpu.launches
    assert first == second
    assert gpu.driver.early_launches + gpu.driver.cooperative_launches == 2 * bool(resources)


def test_a_failed_guard_launches_nothing(gpu):
    launch = gpu.load(artifact("*f32", guards=(ALIGNED, Guard(("lt", ("grid", 1), 3), "the grid is low"))))
    answers = [launch(1, y, 1, 0, address) for y, address in [(1, 260), (2, 256), (3, 256)] * 2]
    assert answers == [False, True, False] * 2
    assert [launched.blocks for launched in gpu.launches] == [2, 2]


def test_a_tensor_map_is_encoded_once_for_what_it_reads(gpu):
    line = TensorMap("tf32", ("add", POINTER, 32), (("div", ROWS, 2),), (), (16,), 0, fill_nan=True)
    launch = gpu.load(artifact("*bf16", "i32", "f32", guards=(ALIGNED,), tensor_maps=(MATRIX, line)))
    for address, rows, scale in [(256, 10, 1.0), (256, 10, 2.0), (258, 10, 1.0), (256, 12, 1.0), (256, 10, 1e300)]:
        launch(1, 1, 1, 0, address, rows, scale)
    assert gpu.maps == [
        ("BFLOAT16", 256, [64, 10], [128], [64, 8], 128, False),
        ("TFLOAT32", 288, [5], [], [16], 0, True),
        ("BFLOAT16", 256, [64, 12], [128], [64, 8], 128, False),
        ("TFLOAT32", 288, [6], [], [16], 0, True),
    ]
    expected = [struct.pack("Q", address) * 16 for address in (256, 288)]
    assert [launched.parameters[3:5] for launched in gpu.launches] == [expected] * 4


def test_an_array_that_has_only_moved_keeps_its_map(gpu):
    launch = gpu.load(artifact("*bf16", "i32", guards=(ALIGNED,), tensor_maps=(MATRIX,)))
    addresses = 256, 2**40, 258, 4096, 256
    assert [launch(1, 1, 1, 0, address, 10) for address in addresses] == [True, True, False, True, True]
    assert len(gpu.maps) == 1
    found = [struct.unpack_from("Q", launched.parameters[2], ADDRESS_OFFSET)[0] for launched in gpu.launches]
    assert found == [256, 2**40, 4096, 256]


def test_a_computed_address_gets_a_map_of_its_own(gpu):
    line = TensorMap("f32", ("add", POINTER, 32), (8,), (), (8,), 0)
    launch = gpu.load(artifact("*f32", guards=(ALIGNED,), tensor_maps=(line,)))
    assert all(launch(1, 1, 1, 0, address) for address in (256, 512, 256))
    assert [address for _, address, *_ in gpu.maps] == [288, 544]


@pytest.mark.parametrize("address, rows", [(258, 1), (256, -1)])
def test_a_tensor_map_that_the_driver_refuses_is_described(gpu, address, rows):
    with pytest.raises(LaunchError, match=rf"TMA cannot describe the array at {address:#x} with sides \[{rows}, 64\]"):
        gpu.load(artifact("*bf16", "i32", tensor_maps=(MATRIX,)))(1, 1, 1, 0, address, rows)


def test_changing_pointers_leave_the_cache_bounded():
    launch = Recorder().load(artifact("*f32", guards=(Guard(("eq", POINTER, 0), "it is null"),)))
    for step in range(3 * launcher.CACHE_ENTRIES):
        assert not launch(1, 1, 1, 0, 16 * step + 4)
    assert len(launch.maps) <= launcher.CACHE_ENTRIES


@pytest.mark.parametrize(
    "resources, programs, blocks",
    [
        ({"cluster": 2}, 100, 200),
        ({"persistent": True}, 3, 3),
        ({"persistent": True}, 100, 8),
        ({"persistent": True, "shared_bytes": 200_000}, 100, 4),
        ({"persistent": True, "shared_bytes": 200_000, "cluster": 2}, 1, 2),
        ({"persistent": True, "shared_bytes": 200_000, "cluster": 3}, 100, 3),
    ],
)
def test_the_number_of_blocks(gpu, resources, programs, blocks):
    gpu.load(artifact(**resources))(programs, 1, 1, 0)
    assert (gpu.launches[0].blocks, gpu.launches[0].parameters[0]) == (blocks, struct.pack("i", programs))


def test_a_grid_beyond_the_hardware_is_refused(gpu):
    assert gpu.load(artifact())(2**31 - 1, 1, 1, 0)
    with pytest.raises(LaunchError, match=r"grid \(32768, 32768, 1\) of kernel has more than 1073741823 programs"):
        gpu.load(artifact(cluster=2))(2**15, 2**15, 1, 0)


def test_threads_never_see_each_others_arguments(gpu):
    launch = gpu.load(artifact("i32"))
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-6)
    try:
        with ThreadPoolExecutor(8) as pool:
            assert all(pool.map(lambda n: launch(n, 1, 1, 0, n), range(1, 801)))
    finally:
        sys.setswitchinterval(interval)
    seen = sorted((launched.blocks, launched.parameters[0]) for launched in gpu.launches)
    assert seen == [(n, struct.pack("i", n)) for n in range(1, 801)]


@pytest.mark.parametrize("other_is_current", [False, True])
def test_a_launch_leaves_the_current_context_as_it_was(gpu, other_is_current):
    second = type(gpu)(index=1, driver=gpu.driver)
    before = [gpu.context.handle] if other_is_current else []
    gpu.driver.thread.contexts[:] = before
    assert second.load(artifact())(1, 1, 1, 0)
    assert len(second.launches) == 1 and gpu.driver.thread.contexts == before


def test_a_captured_launch_keeps_its_own_arguments(gpu):
    stream = Stream(gpu)
    graph = gpu.driver.graphs[stream.handle] = []
    launch = gpu.load(artifact("*bf16", "i32", tensor_maps=(MATRIX,)))
    for rows in 5, 6:
        launch(1, 1, 1, stream.handle, 256, rows)
    assert gpu.is_capturing(stream.handle) and not gpu.is_capturing(0) and not gpu.launches
    for work in graph:
        work()
    assert [launched.parameters[1] for launched in gpu.launches] == [struct.pack("i", 5), struct.pack("i", 6)]


def test_a_repeated_launch_runs_no_python():
    gpu, grid_is_low = Recorder(), Guard(("lt", ("grid", 1), 3), "the grid is low")
    resources = {"tensor_maps": (MATRIX, MATRIX), "cluster": 2, "persistent": True, "early": True}
    launch = gpu.load(artifact("*bf16", "i32", "f32", "i1", guards=(ALIGNED, grid_is_low), **resources))
    stream, files = Stream(gpu), set()
    calls = [(x, 2, 3, stream.handle, 4096 * x, 10 + x, 0.1, True) for x in (1, 50)]
    assert all(launch(*call) for call in calls)
    sys.setprofile(lambda frame, *_: files.add(frame.f_code.co_filename))
    try:
        assert all(launch(*call) for call in calls)
    finally:
        sys.setprofile(None)
    assert gpu.launches[2:] == gpu.launches[:2] and not {launcher.__file__, parameters.__file__} & files
    assert (gpu.driver.latest_stream, gpu.driver.early_launches) == (stream.handle, 4)


def test_a_failed_launch_names_the_kernel_and_the_cause(gpu):
    with pytest.raises(LaunchError, match=r"launching kernel failed with CUDA_ERROR_INVALID_HANDLE.*another GPU"):
        gpu.load(artifact())(1, 1, 1, 12345)


def test_the_launch_configuration_is_laid_out_as_the_drivers():
    config = real.CUlaunchConfig()
    config.gridDimX, config.blockDimX, config.sharedMemBytes, config.hStream, config.numAttrs = 1, 2, 3, 2**40, 5
    ours = LaunchConfig.from_buffer_copy(ctypes.string_at(config.getPtr(), ctypes.sizeof(LaunchConfig)))
    assert (ours.grid[0], ours.block[0], ours.shared_bytes, ours.stream, ours.attribute_count) == (1, 2, 3, 2**40, 5)


@pytest.mark.parametrize("early", [False, True])
def test_only_an_early_kernel_may_overlap_the_one_before(gpu, early):
    assert gpu.load(artifact("i32", early=early))(1, 1, 1, 0, 7)
    assert gpu.driver.early_launches == early


def test_a_cooperative_grid_is_launched_as_such_unless_it_cannot_be_resident(gpu):
    launch = gpu.load(artifact("i32", cooperative=True))
    assert launch(4, 2, 1, 0, 7) and launch(8, 1, 1, 0, 7)
    with pytest.raises(LaunchError, match=r"more than 8 programs.*holds at once"):
        launch(3, 3, 1, 0, 7)
    assert gpu.driver.cooperative_launches == len(gpu.launches) == 2


def test_a_launch_attribute_is_laid_out_as_the_drivers():
    attributes, config = [real.CUlaunchAttribute(), real.CUlaunchAttribute()], real.CUlaunchConfig()
    for value, attribute in enumerate(attributes, 1):
        attribute.id, attribute.value.programmaticStreamSerializationAllowed = EARLY, value
    config.attrs = attributes
    ours = LaunchConfig.from_address(config.getPtr()).attributes[:2]
    assert [(each.id, each.value) for each in ours] == [(6, 1), (6, 2)] and ctypes.sizeof(LaunchAttribute) == 72


def test_tensor_map_modes_are_the_drivers_numbers():
    names = {"i8": "UINT8", "f8e5": "UINT8", "i16": "UINT16", "u32": "UINT32", "u64": "UINT64", "i32": "INT32"}
    names |= {"i64": "INT64", "f16": "FLOAT16", "f32": "FLOAT32", "f64": "FLOAT64", "bf16": "BFLOAT16"}
    for element, name in names.items():
        _, (kind, *_, swizzle, promotion, _) = description.encoding(TensorMap(element, 0, (), (), (), 64))
        assert real.CUtensorMapDataType(kind).name.endswith(f"TYPE_{name}")
        assert real.CUtensorMapSwizzle(swizzle).name.endswith("_64B")
        assert real.CUtensorMapL2promotion(promotion).name.endswith("_128B")


def test_attributes_are_the_drivers_numbers():
    resources = artifact(early=True, cooperative=True, cluster=16, shared_bytes=5).cuda
    at_launch = {
        real.CUlaunchAttributeID(n).name: value for n, value in description.launch_attributes(resources).items()
    }
    at_load = {
        real.CUfunction_attribute(n).name: value for n, value in description.function_attributes(resources).items()
    }
    assert at_launch | at_load == {
        "CU_LAUNCH_ATTRIBUTE_COOPERATIVE": 1,
        "CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION": 1,
        "CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES": 5,
        "CU_FUNC_ATTRIBUTE_NON_PORTABLE_CLUSTER_SIZE_ALLOWED": 1,
    }
