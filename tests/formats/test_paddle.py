"""Paddle's programs: the public samples, and small ones written here."""

import json

import pytest

JOB = "--cluster 4xH100 --batch 8"


def var(name, *dims, stored=False, kind="FP32"):
    sizes = " ".join(f"dims: {size}" for size in dims)
    tensor = f"lod_tensor {{ tensor {{ data_type: {kind} {sizes} }} }}"
    return f'vars {{ name: "{name}" type {{ type: LOD_TENSOR {tensor} }} persistable: {stored} }}'


def op(kind, inputs, outputs, more=""):
    def slots(key, given):
        pairs = (word.split("=") for word in given.split())
        return " ".join(f'{key} {{ parameter: "{s}" arguments: "{n}" }}' for s, n in pairs)

    return f'ops {{ {slots("inputs", inputs)} {slots("outputs", outputs)} type: "{kind}" {more} }}'


def program(*blocks):
    return "".join(
        f"blocks {{\n idx: {i} parent_idx: {i - 1}\n" + "\n".join(items) + "\n}\n"
        for i, items in enumerate(blocks)
    )


LAYER = [
    var("x", -1, 16),
    var("w", 16, 4, stored=True),
    var("h", -1, 4),
    op("mul", "X=x Y=w", "Out=h"),
    op("relu", "X=h", "Out=h"),
]
LOSS = [var("loss", 1), op("mean", "X=h", "Out=loss")]
BACKWARD = [
    var("loss@GRAD", 1),
    var("h@GRAD", -1, 4),
    var("w@GRAD", 16, 4),
    var("rate", 1, stored=True),
    op("fill_constant", "", "Out=loss@GRAD"),
    op("mean_grad", "X=h Out@GRAD=loss@GRAD", "X@GRAD=h@GRAD"),
    op("mul_grad", "X=x Y=w Out@GRAD=h@GRAD", "Y@GRAD=w@GRAD"),
]


def update(kind):
    return [op(kind, "Param=w Grad=w@GRAD LearningRate=rate", "ParamOut=w")]


@pytest.mark.parametrize(
    ("name", "parameters", "flops", "shape"),
    [
        ("fit_a_line.__model__", 14, 2 * 13, [8, 1]),
        ("mobilenet_v1.__model__", 4_231_976, 1_137_480_704, [8, 1000]),
        ("resnet_cifar_2018.__model__", 466_906, 138_249_472, [8, 10]),
        (
            "text_lstm.__model__",
            5147 * 128 + 2 * 128 * 512 + 512 + 896 + 129 * 96 + 97 * 2,
            None,
            [8, 2],
        ),
        ("ocr_rec_attention.pdmodel", None, None, [8, 40, 187]),
        ("ctr_dnn_TRAIN.main_program", None, None, []),
        ("pir_ifelse.json", 0, 0, []),
        ("pir_thresholded_relu.json", 0, 0, []),
    ],
)
def test_a_sample_is_read_whole_and_plans(cli, data, name, parameters, flops, shape):
    sizes = "" if name.startswith("pir") else "--batch 8 --seq 320"
    found = cli.json("inspect", data / "paddle" / name, sizes)
    assert found["unknown_ops"] == []
    assert not any("ignored the" in warning for warning in found["warnings"])
    assert [int(size) for size in found["outputs"][0]["shape"]] == shape
    assert parameters is None or int(found["parameter_count"]) == parameters
    assert flops is None or found["forward_matmul_flops"] == 8 * flops
    cluster = data / "clusters/paddle_single.json"
    plan = cli.json("plan", data / "paddle" / name, sizes, "--mesh 8 --cluster", cluster)
    assert plan["status"] in ("STATUS_OPTIMAL", "STATUS_FEASIBLE")
    assert any("control flow" in each for each in plan["warnings"]) == ("ifelse" in name)


def test_text_and_binary_are_the_same_program(cli, data):
    paths = [data / f"paddle/ctr_dnn_TRAIN.main_program{end}" for end in ("", ".pbtxt")]
    binary, text = (cli.json("evaluate", path, JOB, "--layout tp=2") for path in paths)
    assert binary == text


@pytest.mark.parametrize(
    "name", ["mobilenet_v1.__model__", "ctr_dnn_TRAIN.main_program.pbtxt", "pir_ifelse.json"]
)
def test_a_program_that_is_cut_off_is_refused(cli, data, write, name):
    whole = (data / "paddle" / name).read_bytes()
    for size in (40, len(whole) // 3, len(whole) - 20):
        message = cli.error("inspect", write(whole[:size], "cut"), "--batch 8")
        assert "cut: " in message
        assert "cut off" in message


def test_a_training_program_gets_the_plan_of_its_forward_part(cli, write):
    forward = cli.json("plan", write(program(LAYER + LOSS)), JOB)
    assert [each["name"] for each in forward["operators"]] == ["h", "h@2", "loss"]
    assert (
        cli.json("plan", write(program(LAYER + LOSS + BACKWARD + update("adam"))), JOB) == forward
    )
    other = cli.run("plan", write(program(LAYER + LOSS + BACKWARD + update("sgd"))), JOB)
    assert "the program's optimizer is sgd" in other.stderr


def test_a_scaled_loss_is_the_loss(cli, write):
    scaling = [var("loss_scaling_0", 1, stored=True), var("scaled", 1)]
    scaling.append(op("elementwise_mul", "X=loss Y=loss_scaling_0", "Out=scaled"))
    plain, scaled = (
        cli.json("inspect", write(program(LAYER + LOSS + more)), "--batch 8")
        for more in ([], scaling)
    )
    assert scaled == plain


def test_a_column_of_indices_gathers_rows(cli, write):
    picking = [var("at", -1, 1, kind="INT64"), var("y", -1, 4)]
    text = program([*LAYER, *picking, op("gather", "X=h Index=at", "Out=y")])
    assert cli.json("inspect", write(text), "--batch 8")["outputs"][0]["shape"] == ["8", "4"]


def test_ordinary_variants_of_the_text_are_the_same_program(cli, write):
    text = program(LAYER)
    later = text.replace("lod_tensor", "dense_tensor").replace("LOD_", "DENSE_")
    wanted = cli.json("inspect", write(text), "--batch 8")
    for variant in (later, f"\n# saved\n{text}", text.replace("\n", "\r\n").encode("utf-16")):
        assert cli.json("inspect", write(variant), "--batch 8") == wanted


def test_a_loop_is_replicated_as_a_unit_with_what_its_body_reads(cli, write):
    loop = op("while", "Condition=go", "Out=h", 'attrs { name: "sub_block" block_idx: 1 }')
    outer = [*LAYER, var("go", 1, kind="BOOL"), var("v", 4, 4, stored=True), loop, *LOSS]
    plan = cli.json("plan", write(program(outer, [op("mul", "X=h Y=v", "Out=h")])), JOB)
    (unit,) = [each for each in plan["operators"] if each["type"] == "control_flow"]
    assert [each["tensor"] for each in unit["inputs"]] == ["go", "h@2", "v"]
    assert unit["outputs"][0]["local_shape"] == ["8", "4"]
    assert any("replicated as a unit" in warning for warning in plan["warnings"])
    assert "block 1 is missing" in cli.error("inspect", write(program(outer)), "--batch 8")


@pytest.mark.parametrize(("kind", "inputs"), [("fancy", "X=h"), ("relu", "X=h Extra=x")])
def test_an_operator_that_is_not_known_in_that_form_is_a_warning(cli, write, kind, inputs):
    text = program([*LAYER, var("y", -1, 7), op(kind, inputs, "Out=y")])
    found = cli.json("inspect", write(text), "--batch 8")
    assert [name.rstrip("?") for name in found["unknown_ops"]] == [f"paddle:{kind}"]
    assert found["outputs"][0]["shape"] == ["8", "7"]


def test_bad_programs_are_refused_by_name(cli, write):
    undeclared = program([*LAYER, op("relu", "X=ghost", "Out=h")])
    assert "'ghost' is not declared" in cli.error("inspect", write(undeclared), "--batch 8")
    image = program([var("image", -1, -1, -1), op("relu", "X=image", "Out=image")])
    wanted = "--dim image_1=N --dim image_2=N for the shape of 'image'"
    assert wanted in cli.error("plan", write(image), JOB)
    assert "computes nothing" in cli.error("inspect", write(program([var("x", 4)])))
    relu = {"#": "1.relu", "I": [{"%": 7}], "O": []}
    pir = {"base_code": {}, "program": {"regions": [{"blocks": [{"ops": [relu]}]}]}}
    assert "%7 is not declared" in cli.error("inspect", write(json.dumps(pir)))


def test_a_pool_keeps_a_window_that_starts_in_its_padding(cli, write):
    sizes = (("ksize", 2), ("strides", 2), ("paddings", 1))
    more = " ".join(f'attrs {{ name: "{k}" type: INTS ints: {n} ints: {n} }}' for k, n in sizes)
    more += ' attrs { name: "ceil_mode" type: BOOLEAN b: true }'
    pool = [var("x", -1, 3, 5, 5), var("y", -1, 3, 4, 4), op("pool2d", "X=x", "Out=y", more)]
    result = cli.json("inspect", write(program(pool), "pool.pbtxt"), "--batch 2")
    assert result["outputs"][0]["shape"] == ["2", "3", "4", "4"]
