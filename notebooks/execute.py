"""Run the notebooks and save their figures. Usage: execute.py [--check] [NAME ...]

With --check nothing is saved. A notebook fails if a cell raises an error or prints a warning.
"""

import sys
from pathlib import Path

import nbclient
import nbformat

HERE = Path(__file__).parent
names = [word for word in sys.argv[1:] if word != "--check"]
for path in [HERE / f"{name}.ipynb" for name in names] or sorted(HERE.glob("*.ipynb")):
    print("Running", path.name, flush=True)
    notebook = nbclient.execute(nbformat.read(path, 4), timeout=1200, record_timing=False)
    for output in (output for cell in notebook.cells for output in cell.get("outputs", [])):
        if output.get("name") == "stderr":
            sys.exit(f"{path.name} printed a warning:\n{output.text}")
    if "--check" not in sys.argv:
        nbformat.write(notebook, path)
