"""The number of threads that a runner uses."""

import os
import subprocess
import sys

import cv2
import pytest

from siamfast_model.runtime import parallel

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="CPU affinity needs Linux")


@pytest.mark.parametrize(
    ("variable", "usable_cpu_count", "expected"),
    [("", 8, 4), ("", 3, 3), ("2", 8, 2), ("6,2", 8, 6), ("64", 3, 3), ("0", 8, 4), ("x", 8, 4)],
)
def test_thread_count_on_four_cores_with_two_hardware_threads(
    tmp_path, monkeypatch, variable, usable_cpu_count, expected
):
    for cpu in range(8):
        (topology := tmp_path / f"cpu{cpu}" / "topology").mkdir(parents=True)
        (topology / "thread_siblings_list").write_text(f"{cpu % 4},{cpu % 4 + 4}\n")
    monkeypatch.setattr(parallel, "_CPU_DIRECTORY", tmp_path)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(8)))
    monkeypatch.setattr(cv2, "getNumberOfCPUs", lambda: usable_cpu_count)
    monkeypatch.setenv("OMP_NUM_THREADS", variable)
    assert parallel.get_thread_count() == expected


def test_thread_count_is_limited_by_the_affinity_mask():
    script = (
        "import os; os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])\n"
        "from siamfast_model.runtime.parallel import get_thread_count; print(get_thread_count())"
    )
    environment = os.environ | {"OMP_NUM_THREADS": "8"}
    assert int(subprocess.check_output([sys.executable, "-c", script], env=environment)) == 1
