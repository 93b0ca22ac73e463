"""`python -m tests.fuzz_tables --seconds 600` plans damaged and bloated tables, under caps on memory and time.

Each must give a plan with finite rates or an InputError. Those that do not are written to --out.
"""

import argparse
import json
import random
import resource
import signal
import sys
import tempfile
import time
from pathlib import Path

import hvdtrain
from hvdtrain.strategy.loading import MAX_TABLE_BYTES, load_table, shipped_tables

MAX_MEMORY = 2**30
MAX_CPU_SECONDS = 10
PIECES = [
    *" \t\n:,-?[]{}()&*!|>'\"#%@`/\\.=+x0\0\u00a0\u2018\u2019\u201c\u201d\u2028\x85\u00b2\u0663",
    *("&a ", "*a", "*a,", "<<: *a\n", "<<: ", "? ", "- ", "---\n", "// ", "%YAML 1.1\n---\n", "%YAML 1.7\n---\n"),
    *("!!bool ", "!!int ", "!!float ", "!!null ", "!!set ", "!x:int ", "dict(", "t = ", "f'{1}'", "b'a'", "1,", ":1"),
    *("0x", "0o", "1e308", "1e-320", ".nan", ".inf", "1/0", "3/4", "1j", "none", "null", "off", "true", "''", "[]"),
    *('"\\ud800"', '"\\UFFFFFFFF"', '"\\0"', "(1, 2)", "{},", "every_phase: ", "model_options: ", "synthetic: "),
]


class Overrun(BaseException):
    pass


def seeds():
    for name, path in shipped_tables().items():
        values = load_table(name).to_json()
        yield from (path.read_text(), path.read_text(), json.dumps(values, indent=1), f"table = {values}")


def mutated(text, draw):
    for _ in range(draw.choice([1, 1, 2, 4])):
        start = draw.randrange(len(text) + 1)
        end = start + draw.choice([0, 0, 1, 3, 20])
        if draw.random() < 0.5 and (colon := text.find(": ", start)) > 0:  # a whole value, which gets past the syntax
            start = end = colon + 2
            while text[end : end + 1] not in ("", ",", "\n", "}"):
                end += 1
        piece = "".join(draw.choices(PIECES, k=draw.choice([1, 1, 2, 3])))
        piece = draw.choice([piece, piece, piece, text[start:end], ""])
        times = draw.choices([1, 30, 6000, MAX_TABLE_BYTES], [300, 20, 4, 1])[0]
        room = (MAX_TABLE_BYTES - len(text.encode())) // max(len(piece.encode()), 1)
        text = text[:start] + piece * min(times, room) + text[end:]
    return text


def fault_in(file):
    signal.setitimer(signal.ITIMER_PROF, MAX_CPU_SECONDS)
    try:
        json.dumps(hvdtrain.plan(file, lr_at=[0, 1]), allow_nan=False, ensure_ascii=False).encode()
    except hvdtrain.InputError:
        pass
    except (Exception, Overrun) as error:
        return repr(error)[:200]
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)
    return None


def overrun(*_):
    raise Overrun


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=600)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--out", type=Path)
    args = parser.parse_args()
    out = args.out or Path(tempfile.mkdtemp())
    texts = list(seeds())
    draw = random.Random(args.seed)
    out.mkdir(parents=True, exist_ok=True)
    resource.setrlimit(resource.RLIMIT_DATA, (MAX_MEMORY, MAX_MEMORY))
    signal.signal(signal.SIGPROF, overrun)
    tried = 0
    faults = 0
    slowest = 0
    deadline = time.monotonic() + args.seconds
    while time.monotonic() < deadline:
        (file := out / "table").write_text(mutated(draw.choice(texts), draw))
        started = time.process_time()
        if fault := fault_in(file):
            print(f"{file.rename(out / f'fault-{tried}')}: {fault}", flush=True)
        tried = tried + 1
        faults = faults + bool(fault)
        slowest = max(slowest, time.process_time() - started)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
    print(f"{tried:,} tables, {faults} faults; the slowest took {slowest:.1f} s, and memory peaked at {peak:.0f} MB")
    return bool(faults)


if __name__ == "__main__":
    sys.exit(main())
