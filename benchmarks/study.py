"""Studies that carry on where they stopped: each finished case is a file under work/."""

import json
import time
from pathlib import Path

import pandas as pd

from pymc_lensing.data.writing import write_file_atomically

WORK = Path(__file__).parent / "work"


def study(name, cases, measure):
    """A table of `measure(*case)` for each case. Delete work/<name> to start afresh."""
    folder, rows = WORK / name, []
    folder.mkdir(parents=True, exist_ok=True)
    for case in cases:
        file = folder / f"{'-'.join(map(str, case))}.json"
        if not file.exists():
            start = time.perf_counter()
            row = measure(*case) | {
                "case": file.stem,
                "seconds": round(time.perf_counter() - start),
            }
            with write_file_atomically(file) as partial:
                partial.write_text(json.dumps(row, default=float))
            print(name, pd.read_json(file, typ="series").to_json(double_precision=2), flush=True)
        rows.append(json.loads(file.read_text()))
    return pd.DataFrame(rows).set_index("case")
