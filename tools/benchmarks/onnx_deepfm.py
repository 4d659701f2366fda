"""A trained DeepFM as an ONNX graph, with all that can be worked out beforehand folded into its weights."""

import os
from typing import Any

import numpy as np
from numpy.typing import NDArray

import pyfmrt
from benchmarks.workloads import Row
from pyfmrt.rows._batch import Batch
from pyfmrt.scorer import describe, model_snapshot
from pyfmrt.table import layout


def ids_of(model: pyfmrt.Model, rows: list[Row]) -> NDArray[np.int64]:
    """For rows that the model has learned, with a token at most in each field. The last id means missing."""
    with model_snapshot(model) as image:
        places = {key: place for place, key in enumerate(image.keys.tolist())}
    ids, batch = np.full((len(rows), len(model.fields)), len(places)), Batch()
    describe(model).schema.codec.encode(rows, batch)
    for number in range(len(rows)):
        for field, key, _, _ in batch.row(number):
            ids[number, field] = places[key]
    return ids


def _graph(model: pyfmrt.Model) -> bytes:
    from onnx import TensorProto, helper, numpy_helper

    with model_snapshot(model) as image:
        weights, totals = image.weights(slice(None)), image.totals
    layers, root = totals["network"].layers(), np.sqrt(totals["pair_scale"] / 2)
    vectors = root * layout.vectors_of(weights)[:, 0, : describe(model).settings.k]
    # The pairs are the square of the vectors' sum less each one's own square, which joins its linear weight.
    alone = weights["linear"] - np.square(vectors).sum(axis=1)
    arrays: dict[str, Any] = {"vectors": np.pad(vectors, ((0, 1), (0, 0))), "alone": np.pad(alone, (0, 1))[:, None]}
    nodes = [
        helper.make_node("Gather", ["vectors", "ids"], ["found"]),
        helper.make_node("Gather", ["alone", "ids"], ["singles"]),
        helper.make_node("ReduceSum", ["singles"], ["linear"]),
        helper.make_node("ReduceSum", ["found"], ["sum"], axes=[0]),
        helper.make_node("ReduceSumSquare", ["sum"], ["pairs"]),
        helper.make_node("Flatten", ["found"], ["x0"], axis=0),
    ]
    matrices = [np.concatenate(layers.fields) / root, *layers.matrices, layers.output[:, None]]
    for at, (matrix, bias) in enumerate(zip(matrices, [*layers.biases, [totals["bias"]]], strict=True)):
        arrays |= {f"w{at}": matrix, f"b{at}": bias}
        nodes.append(helper.make_node("Gemm", [f"x{at}", f"w{at}", f"b{at}"], [f"y{at}"]))
        if at < len(layers.biases):
            nodes.append(helper.make_node("Relu", [f"y{at}"], [f"x{at + 1}"]))
    nodes.append(helper.make_node("Sum", ["linear", "pairs", f"y{len(layers.biases)}"], ["raw"]))
    nodes.append(helper.make_node("Sigmoid", ["raw"], ["score"]))
    graph = helper.make_graph(
        nodes,
        "deepfm",
        [helper.make_tensor_value_info("ids", TensorProto.INT64, [len(model.fields)])],
        [helper.make_tensor_value_info("score", TensorProto.FLOAT, [1, 1])],
        [numpy_helper.from_array(np.asarray(array, np.float32), name) for name, array in arrays.items()],
    )
    return bytes(
        helper.make_model(graph, opset_imports=[helper.make_opsetid("", 12)], ir_version=8).SerializeToString()
    )


def session_of(model: pyfmrt.Model) -> Any:
    """On one thread, for one row of fixed shape, with all of ONNX Runtime's optimisations."""
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # before the import, or it reports to its makers
    import onnxruntime

    onnxruntime.disable_telemetry_events()
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = options.inter_op_num_threads = 1
    return onnxruntime.InferenceSession(_graph(model), options, ["CPUExecutionProvider"])
