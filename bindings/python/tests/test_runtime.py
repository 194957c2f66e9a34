"""Settings, the calls on the whole runtime, and the process's start, forks and end."""

import gc
import importlib.metadata
import os
import pickle
import signal
import sys
import tempfile
import threading
import time
from pathlib import Path
from types import SimpleNamespace

import gpugc
import numpy as np
import pytest
from support import MIB, Cycle, Tensor, isolated, run_python


@isolated()
def test_importing_starts_nothing() -> None:
    assert not {"torch", "cupy"} & set(sys.modules)
    assert "libcuda" not in Path("/proc/self/maps").read_text()
    assert gpugc.__version__ == importlib.metadata.version("gpugc")


def test_settings_add_up_until_the_first_use(tmp_path: Path) -> None:
    code = f"""
import gpugc, numpy, pathlib, pytest
gpugc.configure(backend="host", budget=1 << 30, evict=False)
gpugc.configure(budget="8 MiB", page_size="64KiB", log_file=pathlib.Path("{tmp_path}/log.csv"))
assert (gpugc.stats()["budget_bytes"], gpugc.stats()["page_bytes"]) == (8 << 20, 64 << 10)
first, second = (gpugc.Array(numpy.ones(5 << 20, "u1")) for _ in range(2))
first.__dlpack__()
pytest.raises(gpugc.OutOfMemoryError, second.__dlpack__).match("eviction is off")
pytest.raises(gpugc.Error, gpugc.configure, budget="1GiB").match("already in use")
"""
    run_python(code)
    assert ",allocate failure," in (tmp_path / "log.csv").read_text()


@pytest.mark.parametrize("eviction, loads", [("lru", "== 100"), ("predictive", "< 60")])
def test_the_eviction_policy_is_a_setting(eviction: str, loads: str) -> None:
    run_python(f"""
import gpugc, numpy, pytest
pytest.raises(ValueError, gpugc.configure, eviction="mru").match("neither predictive nor lru")
gpugc.configure(backend="host", budget="8MiB", eviction="{eviction}")
for array in [gpugc.Array(numpy.ones(1 << 20, "u1")) for _ in range(10)] * 10:
    array.__dlpack__()
assert gpugc.stats()["loaded_bytes"] >> 20 {loads}
assert gpugc.stats()["working_set_bytes"] >= 10 << 20 and "Thrashing" in gpugc.report()
""")


@isolated(GPUGC_BACKEND="sim", GPUGC_BUDGET="1GB")
def test_the_environment_overrides_settings_but_not_set_budget() -> None:
    gpugc.configure(backend="host", budget="8MiB")
    assert (gpugc.backend(), gpugc.stats()["budget_bytes"]) == ("sim", 10**9)
    gpugc.set_budget(np.int64(4 * MIB))
    assert gpugc.stats()["budget_bytes"] == 4 * MIB
    with pytest.raises(BufferError, match="sim back end"):
        gpugc.Array([1]).__dlpack__()


@isolated(GPUGC_BACKEND="host")
def test_bad_settings_can_be_put_right() -> None:
    for setting in [{"budget": "lots"}, {"budget": -1}, {"budget": 1 << 70}, {"backend": "tpu"}]:
        with pytest.raises(ValueError, match="is not"):
            gpugc.configure(**setting)
    for size in 0.5, True:
        with pytest.raises(TypeError, match="is not a size"):
            gpugc.configure(headroom=size)
    with pytest.raises(ValueError, match="negative"):
        gpugc.configure(device=-1)
    gpugc.configure(budget=5)
    with pytest.raises(ValueError, match="less than one page"):
        gpugc.stats()
    gpugc.configure(budget="4MiB")
    assert gpugc.stats()["budget_bytes"] == 4 * MIB


def test_lowering_the_budget_evicts_or_changes_nothing() -> None:
    array = gpugc.Array(np.ones(4 * MIB))
    borrower = np.from_dlpack(array)
    with pytest.raises(ValueError, match="too little"):
        gpugc.set_budget("16MiB")
    assert gpugc.stats()["budget_bytes"] == 64 * MIB
    del borrower
    gpugc.set_budget("16MiB")
    assert (gpugc.stats()["budget_bytes"], array.is_resident) == (16 * MIB, False)


def test_statistics_follow_the_memory() -> None:
    gc.disable()
    _held, _ = Tensor(2 * MIB), Cycle(Tensor(4 * MIB))
    del _
    Tensor(6 * MIB)
    stats = gpugc.stats()
    assert stats.keys() == gpugc.Stats.__annotations__.keys()
    assert (stats["live_bytes"], stats["reserved_bytes"]) == (6 * MIB, 12 * MIB)
    assert "12.00 MiB" in gpugc.report()
    assert gpugc.purge_nursery() == 6 * MIB
    done = gpugc.perform_gc()
    assert (done["collected_bytes"], done["returned_bytes"]) == (4 * MIB, 4 * MIB)


def test_errors_can_be_pickled() -> None:
    error = pickle.loads(pickle.dumps(gpugc.OutOfMemoryError("why")))
    assert (type(error), str(error)) == (gpugc.OutOfMemoryError, "why")


@pytest.mark.parametrize("opened", [False, True])
@isolated(GPUGC_BACKEND="host")
def test_libraries_are_never_given_host_memory(opened: bool) -> None:
    cuda = SimpleNamespace(device_count=lambda: 1)
    sys.modules["torch"] = SimpleNamespace(version=SimpleNamespace(cuda="13.0"), cuda=cuda)
    if opened:
        gpugc.stats()
    with pytest.raises(gpugc.Error, match="the host back end was chosen"):
        gpugc.install_torch()
    cuda.device_count = lambda: 0
    with pytest.raises(gpugc.Error, match="needs an NVIDIA GPU"):
        gpugc.install_torch()


@isolated(GPUGC_BACKEND="host", GPUGC_BUDGET="16MiB")
def test_a_forked_child_may_drop_but_not_use_the_parents_memory() -> None:
    for _ in range(20):
        Cycle(Tensor(4 * MIB))
    array = gpugc.Array([1, 2])
    held = [Tensor(MIB), np.from_dlpack(array)]
    if os.fork() == 0:
        held.clear()
        gc.collect()
        for call in array.numpy, array.evict, gpugc.stats, gpugc.configure:
            with pytest.raises(gpugc.Error, match="forked"):
                call()
        sys.exit(0)
    assert os.wait()[1] == 0
    assert held[1].tolist() == [1, 2]


def test_the_interpreter_ends_while_threads_allocate() -> None:
    code = """
import atexit
atexit.register(lambda: print(Tensor(MIB).address > 0))
import threading, time, gpugc, numpy
from support import MIB, Cycle, Tensor

def litter(make):
    while True:
        Cycle(make())
        time.sleep(0.0002)

lend = lambda: numpy.from_dlpack(gpugc.Array(numpy.ones(MIB // 8)))
held = [Tensor(MIB), lend(), gpugc.Array([1]).__dlpack__()]
for make in lend, lambda: Tensor(8 * MIB):
    threading.Thread(target=litter, args=(make,), daemon=True).start()
while gpugc.stats()["young_collections"] < 3:
    time.sleep(0.001)
"""
    assert run_python(code, GPUGC_BACKEND="host", GPUGC_BUDGET="64GiB") == "True\n"


@pytest.mark.parametrize("collect", ["gpugc.perform_gc()", "[Tensor(8 * MIB) for _ in range(4)]"])
def test_the_interpreter_ends_while_a_finalizer_runs(collect: str) -> None:
    code = f"""
import gc, sys, threading, time, gpugc
from support import MIB, Cycle, Tensor

class Endless(Cycle):
    def __del__(self):
        entered.set()
        while True:
            time.sleep(0.001)

class SlowToEnd:
    def __del__(self, sleep=time.sleep):
        sleep(0.2)

entered, sys.modules["slow"] = threading.Event(), SlowToEnd()
gc.set_threshold(10**9)
Endless()
threading.Thread(target=lambda: {collect}, daemon=True).start()
print(entered.wait(60))
"""
    assert run_python(code, GPUGC_BACKEND="host", GPUGC_BUDGET="64MiB") == "True\n"


@isolated(GPUGC_BACKEND="host")
def test_a_child_that_is_forked_while_the_runtime_opens_gets_errors() -> None:
    with tempfile.TemporaryDirectory() as folder:
        # Opening the log waits for a reader.
        os.mkfifo(log := Path(folder, "log"))
        gpugc.configure(log_file=log)
        opener = threading.Thread(target=gpugc.stats)
        opener.start()
        wait_until_asleep(opener)
        if os.fork() == 0:
            signal.alarm(20)
            os._exit("forked" not in str(pytest.raises(gpugc.Error, gpugc.stats).value))
        with log.open():
            opener.join()
    assert os.wait()[1] == 0


def wait_until_asleep(thread: threading.Thread) -> None:
    status, looks = Path(f"/proc/self/task/{thread.native_id}/status"), 0
    while looks < 20:
        time.sleep(0.005)
        looks = looks + 1 if "(sleeping)" in status.read_text() else 0


@isolated(GPUGC_BACKEND="host")
def test_a_child_that_is_forked_before_the_first_use_has_its_own_runtime() -> None:
    gpugc.configure(budget="8MiB")
    if os.fork() == 0:
        os._exit(gpugc.stats()["budget_bytes"] != 8 * MIB)
    assert os.wait()[1] == 0
