"""Sites get new ids, and the model keeps what it has learned about them. The ad log is generated."""

import tempfile
from pathlib import Path

import pyfmrt
from pyfmrt.data.generated import FIELDS, AdLog

log = AdLog()
model = pyfmrt.FFM(FIELDS)
model.learn_many(*log.rows(50_000))

# The overlap: each row has the old site and its new id.
switch = pyfmrt.SpaceSwitch(model, retiring=["site"], arriving={"publisher": "categorical"})
for row, click in zip(*log.rows(5_000, start=50_000), strict=True):
    switch.learn({**row, "publisher": row["site"][::-1]}, click)

# A switch can be saved in any phase.
with tempfile.TemporaryDirectory() as folder:
    switch.save(Path(folder, "switch.fmrt"))
    print(pyfmrt.load(Path(folder, "switch.fmrt")))

# After cut-over, only the new id comes.
switch.cut_over()
rows, clicks = log.rows(10_000, start=55_000)
for row in rows:
    row["publisher"] = row.pop("site")[::-1]
switch.learn_many(rows[:5_000], clicks[:5_000])
print(switch)
print(f"log loss of the pair:           {pyfmrt.evaluate(switch, rows[5_000:], clicks[5_000:])['logloss']:.4f}")

finished = switch.finish()
print(f"log loss of the finished model: {pyfmrt.evaluate(finished, rows[5_000:], clicks[5_000:])['logloss']:.4f}")
print(finished)
