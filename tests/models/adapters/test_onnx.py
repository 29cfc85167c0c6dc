from functools import partial

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper, numpy_helper
from onnx.reference import ReferenceEvaluator
from onnxruntime import InferenceSession
from sklearn import linear_model
from sklearn.compose import make_column_transformer
from sklearn.ensemble import GradientBoostingClassifier, RandomForestClassifier
from sklearn.impute import SimpleImputer
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.naive_bayes import GaussianNB
from sklearn.neural_network import MLPClassifier, MLPRegressor
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler
from sklearn.svm import LinearSVC

import whyphi
from tests.support.boosters import assert_explained
from tests.support.models import assert_matches, fit, mixed, numbers, outcome, quietly
from whyphi.models.adapters import onnx as source
from whyphi.models.building import build_model
from whyphi.schemas.errors import InvalidInput, ModelRefused
from whyphi.shapley.forms import Network
from whyphi.tables.table import as_table

TABLE, SCORE = numbers()
TABLE = TABLE.astype(np.float32).astype(np.float64)


def graph(nodes, constants, *, batch="n", dtype=TensorProto.FLOAT):
    """A model from `x` (batch, 4) to `y`. Each node is (operator, inputs, output, attributes)."""
    made = [helper.make_node(op, ins, [out], **dict(*more)) for op, ins, out, *more in nodes]
    arrays = [numpy_helper.from_array(np.float32(v), name) for name, v in constants.items()]
    x = helper.make_tensor_value_info("x", TensorProto.FLOAT, [batch, 4])
    y = helper.make_tensor_value_info("y", dtype, None)
    proto = helper.make_graph(made, "test", [x], [y], arrays)
    return helper.make_model(proto, opset_imports=[helper.make_opsetid("", 17)], ir_version=9)


def weights(width):
    rng = np.random.default_rng(width)
    shapes = {"w": (4, 5), "b": 5, "v": (5, width), "c": width, "m": 4, "n": 5}
    found = {name: rng.normal(size=shape) for name, shape in shapes.items()}
    return found | {"wT": found["w"].T, "vT": found["v"].T, "s": rng.uniform(1, 2, 4), "t": [2] * 5}


def pytorch(width, last, **options):
    nodes = [
        ("Flatten", ["x"], "flat"),
        ("Gemm", ["flat", "wT", "b"], "dense", {"transB": 1}),
        ("BatchNormalization", ["dense", "n", "b", "n", "t"], "normal"),
        ("Relu", ["normal"], "hidden"),
        ("Gemm", ["hidden", "vT", "c"], "scores", {"transB": 1, "alpha": 0.5, "beta": 2.0}),
        (last, ["scores"], "y"),
    ]
    return graph(nodes, weights(width), **options)


def keras(width, last):
    nodes = [
        ("Sub", ["x", "m"], "centred"),
        ("Div", ["centred", "s"], "scaled"),
        ("MatMul", ["scaled", "w"], "product"),
        ("Add", ["b", "product"], "dense"),
        ("Tanh", ["dense"], "hidden"),
        ("MatMul", ["hidden", "v"], "scores"),
        (last, ["scores"], "output"),
        ("Identity", ["output"], "y"),
    ]
    return graph(nodes, weights(width))


def exported(fitted, example, **options):
    # skl2onnx 1.20 imports two classes that scikit-learn 1.10 has dropped, and needs neither here.
    with pytest.MonkeyPatch.context() as patch:
        for name in ("PassiveAggressiveClassifier", "PassiveAggressiveRegressor"):
            if not hasattr(linear_model, name):
                patch.setattr(linear_model, name, type(name, (), {}), raising=False)
        import skl2onnx
    opsets = {"": 17, "ai.onnx.ml": 3}
    return quietly(skl2onnx.to_onnx, fitted, example, target_opset=opsets, **options)


def reference(model):
    """By ONNX's own interpreter, which shares nothing with onnxruntime."""
    run = ReferenceEvaluator(model).run

    def outputs(rows):
        columns = run(None, {"x": rows.astype(np.float32)})[0]
        return columns[:, 0] if columns.shape[1] == 1 else columns

    return outputs


def both_classes(probability):
    return lambda rows: np.column_stack([1 - probability(rows), probability(rows)])


def head(model):
    return next(iter(build_model(model, as_table(TABLE)).scorers.values())).head


@pytest.mark.parametrize("export", [pytorch, keras])
@pytest.mark.parametrize(
    ("width", "last", "scale"),
    [
        (1, "Identity", "raw"),
        (2, "Relu", "raw"),
        (3, "Sigmoid", "raw"),
        (1, "Sigmoid", "probability"),
        (3, "Softmax", "probability"),
    ],
)
def test_dense_graphs_become_networks(export, width, last, scale):
    model = export(width, last)
    own = both_classes(reference(model)) if (width, last) == (1, "Sigmoid") else reference(model)
    assert_explained(model, TABLE, {scale: own}, "exact")
    assert isinstance(head(model), Network)


def test_logits_with_stated_classes():
    model = pytorch(3, "Identity")
    explainer = assert_explained(model, TABLE, {"raw": reference(model)}, "exact", classes=[*"abc"])
    assert explainer.signature.targets == ("a", "b", "c")


def test_a_map_from_labels_to_probabilities():
    model, own = keras(3, "Softmax"), reference(keras(3, "Softmax"))
    labels = {"domain": "ai.onnx.ml", "classlabels_int64s": [7, 2, 5]}
    model.graph.node.append(helper.make_node("ZipMap", ["y"], ["maps"], **labels))
    model.opset_import.append(helper.make_opsetid("ai.onnx.ml", 1))
    number = helper.make_tensor_type_proto(TensorProto.FLOAT, [])
    maps = helper.make_sequence_type_proto(helper.make_map_type_proto(TensorProto.INT64, number))
    model.graph.output[0].CopyFrom(helper.make_value_info("maps", maps))
    explainer = assert_explained(model, TABLE, {"probability": own}, "exact")
    assert explainer.signature.targets == (7, 2, 5)


@pytest.mark.parametrize("batch", [1, 7])
def test_a_fixed_batch_size(batch):
    own = reference(pytorch(1, "Softplus"))
    explainer = assert_explained(pytorch(1, "Softplus", batch=batch), TABLE, {"raw": own}, "exact")
    assert "Softplus" in head(pytorch(1, "Softplus", batch=batch)).reason
    with pytest.raises(InvalidInput, match="x0"):
        explainer.explain([None, 1, 2, 3])


@pytest.mark.parametrize("zipmap", [True, False])
@pytest.mark.parametrize(
    ("estimator", "target", "form"),
    [
        (LogisticRegression(), "binary", "Linear"),
        (LogisticRegression(), "multiclass", "Linear"),
        (MLPClassifier((5,), max_iter=30, random_state=0), "binary", "Network"),
        (MLPClassifier((5,), max_iter=30, random_state=0), "multiclass", "Network"),
        (RandomForestClassifier(4, max_depth=3, random_state=0), "binary", "BlackBox"),
        (GradientBoostingClassifier(n_estimators=4), 3, "BlackBox"),
        (GaussianNB(), 3, "BlackBox"),
    ],
)
def test_classifiers_from_skl2onnx(estimator, target, form, zipmap):
    fitted = fit(make_pipeline(StandardScaler(), estimator), TABLE, outcome(SCORE, target))
    model = exported(fitted, np.float32(TABLE[:1]), options={"zipmap": zipmap})
    explainer = whyphi.Explainer(model, TABLE[:9])
    method = explainer.explain(TABLE[9]).explainer
    assert_explained(model, TABLE, {"probability": fitted.predict_proba}, method)
    assert explainer.signature.targets == tuple(fitted.classes_)
    assert type(head(model)).__name__ == form


@pytest.mark.parametrize(
    ("estimator", "target", "method"),
    [
        (Ridge(), "value", "linear"),
        (Ridge(), "several", "linear"),
        (MLPRegressor(hidden_layer_sizes=(5,), max_iter=30, random_state=0), "value", "exact"),
        (LinearSVC(), "binary", "exact"),
        (LinearSVC(), "multiclass", "linear"),
    ],
)
def test_raw_outputs_from_skl2onnx(estimator, target, method):
    fitted = fit(estimator, TABLE, outcome(SCORE, target))
    model = exported(fitted, np.float32(TABLE[:1]))
    own = getattr(fitted, "decision_function", fitted.predict)
    assert_explained(model, TABLE, {"raw": own}, method)


@pytest.mark.parametrize("unknown", ["ignore", "error"])
def test_an_input_for_each_column(unknown):
    frame, score = mixed()
    frame = frame.fillna({"home": "None"}).rename(columns={"age": "age (years)"})
    columns = make_column_transformer(
        (OneHotEncoder(handle_unknown=unknown), ["home"]),
        (SimpleImputer(), ["age (years)", "income"]),
        (StandardScaler(), ["grade"]),
    )
    fitted = fit(make_pipeline(columns, LogisticRegression(C=0.01)), frame, outcome(score, 2))
    example = frame[:1].astype({"age (years)": np.float32, "income": np.float32})
    model = exported(fitted, example)
    explainer = assert_explained(model, frame, {"probability": fitted.predict_proba}, "exact")
    assert explainer.players == tuple(frame)
    row = {"age (years)": 30, "home": "own", "income": 9, "grade": 3}
    with pytest.raises(InvalidInput, match=r"grade.*int64"):
        explainer.explain(row | {"grade": 3.5})
    if unknown == "error":
        with pytest.raises(InvalidInput, match="Unknown Category"):
            explainer.explain(row | {"home": "tent"})
        explainer = whyphi.Explainer(model, frame, categories={"home": sorted(set(frame.home))})
        with pytest.raises(InvalidInput, match="no category 'tent'"):
            explainer.explain(row | {"home": "tent"})


def external(tensor):
    onnx.external_data_helper.set_external_data(tensor, "weights.bin")
    tensor.ClearField("raw_data")
    return tensor


@pytest.mark.parametrize("place", ["initializer", "attribute", "subgraph"])
def test_external_data_is_refused_wherever_it_is(place, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "weights.bin").write_bytes(np.ones(4, np.float32).tobytes())
    tensor = external(numpy_helper.from_array(np.ones(4, np.float32), "k"))
    model = graph([("Add", ["x", "k"], "y")], {})
    if place == "initializer":
        model.graph.initializer.append(tensor)
    else:
        inner = helper.make_graph([], "inner", [], [], [tensor])
        make = partial(helper.make_node, inputs=[], outputs=["k"])
        node = make("Constant", value=tensor) if place == "attribute" else make("If", g=inner)
        model.graph.node.insert(0, node)
    with pytest.raises(ModelRefused, match="external data"):
        source.load(model.SerializeToString())


def test_a_custom_operator_is_refused():
    model = graph([("Mine", ["x"], "y", {"domain": "com.example"})], {})
    with pytest.raises(ModelRefused, match="custom operator 'Mine'"):
        source.load(model.SerializeToString())


def test_a_model_that_gives_only_labels_is_refused():
    model = graph([("ArgMax", ["x"], "y", {"axis": 1})], {}, dtype=TensorProto.INT64)
    with pytest.raises(ModelRefused, match="no floating-point output"):
        source.load(model.SerializeToString())


def test_a_loop_of_nodes_is_refused():
    model = graph([("Identity", ["y"], "a"), ("Add", ["a", "x"], "y")], {})
    with pytest.raises(ModelRefused, match="not a model"):
        source.load(model.SerializeToString())


def test_a_truncated_file_is_refused():
    data = pytorch(1, "Identity").SerializeToString()
    for end in range(0, len(data), 41):
        with pytest.raises(ModelRefused, match="cut short"):
            source.load(data[:end])


def stump(operator, transform, width, weights=(-0.8, 1.7)):
    """One split on the first column, whose leaves add to the first and the last score."""
    if operator == "TreeEnsemble":
        settings = {
            "post_transform": ["NONE", "SOFTMAX", "LOGISTIC", "SOFTMAX_ZERO"].index(transform),
            **dict.fromkeys(["tree_roots", "nodes_featureids", "nodes_truenodeids"], (0,)),
            **dict.fromkeys(["nodes_trueleafs", "nodes_falseleafs", "nodes_falsenodeids"], (1,)),
            "nodes_modes": numpy_helper.from_array(np.uint8([0])),
            "nodes_splits": numpy_helper.from_array(np.float32([0])),
            "leaf_targetids": [0, width - 1],
            "leaf_weights": numpy_helper.from_array(np.float32(weights)),
        }
    else:
        settings = {
            "post_transform": transform,
            **dict.fromkeys(["nodes_treeids", "nodes_featureids"], (0, 0, 0)),
            "nodes_nodeids": [0, 1, 2],
            "nodes_modes": ["BRANCH_LEQ", "LEAF", "LEAF"],
            "nodes_values": [0.0] * 3,
            "nodes_truenodeids": [1, 0, 0],
            "nodes_falsenodeids": [2, 0, 0],
            "target_treeids": [0, 0],
            "target_nodeids": [1, 2],
            "target_ids": [0, width - 1],
            "target_weights": weights,
        }
    settings |= {"domain": "ai.onnx.ml", "n_targets": width}
    # The division is preprocessing, and says nothing about the scores.
    model = graph([("Div", ["x", "two"], "h"), (operator, ["h"], "y", settings)], {"two": 2})
    version = 5 if operator == "TreeEnsemble" else 3
    model.opset_import.append(helper.make_opsetid("ai.onnx.ml", version))
    return model


@pytest.mark.parametrize("operator", ["TreeEnsemble", "TreeEnsembleRegressor"])
@pytest.mark.parametrize("transform", ["NONE", "SOFTMAX", "LOGISTIC", "SOFTMAX_ZERO"])
@pytest.mark.parametrize("width", [1, 2, 3])
def test_a_post_transform_is_labelled_by_what_the_runtime_returns(operator, transform, width):
    model = stump(operator, transform, width)
    session = InferenceSession(model.SerializeToString())

    def output(rows):
        return session.run(None, {"x": np.float32(rows)})[0]

    explainer = whyphi.Explainer(model, TABLE[:10], classes=list("abc")[: max(width, 2)])
    adds_up = np.allclose(output(TABLE).sum(axis=1), 1)
    if output(TABLE).min() < 0:
        expected = {"raw": "margin"}
    else:
        expected = (
            {"probability": "probability"} if adds_up or width > 2 else {"raw": "model output"}
        )
    assert explainer.signature.units == expected
    own = output if width > 1 else lambda rows: output(rows)[:, 0]
    assert_matches(explainer, TABLE[:10], TABLE[10:14], own)
    assert (whyphi.Explainer(model, TABLE[:10]).signature.task == "classification") == adds_up


def test_votes_are_probabilities_and_their_logarithms_are_not():
    votes = stump("TreeEnsemble", "NONE", 3, weights=(1.0, 1.0))
    assert "probability" in whyphi.Explainer(votes, TABLE[:9], classes=[1, 2, 3]).signature.units
    logs = graph([("Softmax", ["x"], "p"), ("Log", ["p"], "y")], {})
    assert "raw" in whyphi.Explainer(logs, TABLE[:9], classes=[1, 2, 3, 4]).signature.units
