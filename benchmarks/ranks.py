"""What diagnosing a two-rank test under `mp.spawn` costs at the default budgets, while one core is kept busy.

taskset -c 0,1 python benchmarks/ranks.py
"""

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from tolbot.model.results_file import load_results

# Each rank notes the CPU time that it has used, since the processes of a diagnosis are killed and never waited for.
SUITE = """
import time, torch, torch.distributed as dist, torch.multiprocessing as mp

def rank_main(rank, store):
    dist.init_process_group("gloo", init_method=f"file://{store}", rank=rank, world_size=2)
    torch.manual_seed(0)
    x, w = torch.randn(32, 64).half(), torch.randn(64, 32).half()
    out = x.chunk(2, 1)[rank] @ w.chunk(2)[rank]
    dist.all_reduce(out)
    try:
        torch.testing.assert_close(out.float(), x.float() @ w.float(), atol=1e-4, rtol=0)
    finally:
        with open("spent", "a") as file:
            print(time.process_time(), file=file)
        dist.barrier()
    dist.destroy_process_group()

def test_tensor_parallel(tmp_path):
    mp.spawn(rank_main, (tmp_path / "store",), nprocs=2)
"""


def measure(folder: Path, *args: str) -> tuple[float, list[float]]:
    """Returns the seconds that a command takes, and the CPU seconds of each rank that it starts."""
    environment, began = os.environ | {"OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo"}, time.monotonic()
    (folder / "spent").write_text("")
    done = subprocess.run([sys.executable, "-m", *args], cwd=folder, env=environment, capture_output=True, text=True)
    if done.returncode != 1:
        sys.exit(f"{' '.join(args)}: exit {done.returncode}\n{done.stdout[-2000:]}{done.stderr[-2000:]}")
    return time.monotonic() - began, [float(line) for line in (folder / "spent").read_text().split()]


def main() -> None:
    with tempfile.TemporaryDirectory() as name, subprocess.Popen([sys.executable, "-c", "while True: pass"]) as busy:
        try:
            folder = Path(name)
            (folder / "pytest.ini").write_text("")
            (folder / "test_it.py").write_text(SUITE)
            plain, own = measure(folder, "pytest")
            whole, spent = measure(folder, "tolbot", "run", "--device", "cpu")
            diagnosis = load_results(folder / "tolbot-results.json").tests[0].checks[0].diagnosis
        finally:
            busy.kill()
    assert diagnosis
    replayed = spent[len(own) :]
    print(f"pytest {plain:.1f} s, tolbot run {whole:.1f} s: {whole / plain:.1f}×")
    print(f"{len(replayed) // 2} replays, which took {diagnosis.seconds:.1f} s of the test's budget")
    print(f"CPU time of a rank: {sum(own) / len(own):.2f} s, and {sum(replayed) / len(replayed):.2f} s in a replay")
    print(f"{diagnosis.cause}, {'confirmed' if diagnosis.confirmed else 'not confirmed'}", *diagnosis.reasons)
    sys.exit(not diagnosis.confirmed)


if __name__ == "__main__":
    main()
