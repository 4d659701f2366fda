"""A program that times one release's calls on request. It uses only what the first release had, and `dtype`."""

import pickle
import sys
import time
from pathlib import Path

import pyfmrt


def main(workload: str, csv: str, dtypes: list[str]) -> None:
    """Answers each line such as "score int8" with the seconds of one pass over the rows."""
    fields, rows, labels = pickle.loads(Path(workload).read_bytes())
    data = pyfmrt.read(csv, binned=[name for name, kind in fields.items() if kind == "binned"]).load()
    models: dict[str, pyfmrt.Model] = {"float32": pyfmrt.FFM(fields)}
    if "int16" in dtypes:
        models["int16"] = pyfmrt.FFM(fields, dtype="int16")
    for model in models.values():
        model.learn_many(data)
    if "int8" in dtypes:
        models["int8"] = models["float32"].freeze("int8")
    for line in sys.stdin:
        job, dtype = line.split()
        call = getattr(models[dtype], job)
        start = time.perf_counter()
        if job.endswith("_many"):
            call(data)
        else:
            for _ in map(call, rows, labels) if job == "learn" else map(call, rows):
                pass
        print(time.perf_counter() - start, flush=True)


if __name__ == "__main__":
    main(sys.argv[1], sys.argv[2], sys.argv[3:])
