"""The cost of each of Paddle's operators, against values worked out by hand."""

import pytest

import shardwright as sw

LAUNCH_SECONDS, FLOPS_A_SECOND, BYTES_A_SECOND = 1e-6, 0.5e9, 1e9
# Arithmetic that fills no tile reaches half of the peak.
DEVICE = {
    "name": "plain",
    "memory_gib": 1,
    "memory_gigabytes_per_second": 1,
    "memory_efficiency": 1,
    "f32_teraflops": 1e-3,
    "matmul_efficiency": 1,
    "launch_microseconds": 1,
}
CLUSTER = {"device": DEVICE, "levels": [{"size": 1}]}

X, IMAGES, LABELS, ROWS = "8x16", "2x4x4x4", "8x1:i64", "4:i64"  # X and IMAGES have 512 bytes.
POOL = {"pooling_type": "avg", "ksize": [2, 2], "strides": [2, 2]}
# Types; inputs; attributes and results; then FLOPs, bytes moved and bytes held.
COSTS = [
    (
        "elementwise_add elementwise_sub elementwise_mul elementwise_div",
        [X, X],
        {},
        128,
        1536,
        1536,
    ),
    ("equal greater_equal less_than", [X, X], {}, 128, 1024 + 128, 1152),
    ("logical_and", ["8x16:bool"] * 2, {}, 128, 384, 384),
    ("logical_not", ["8x16:bool"], {}, 128, 256, 256),
    ("relu square", [X], {}, 128, 1024, 1024),
    ("gelu log", [X], {}, 8 * 128, 1024, 1024),
    ("scale", [X], {"scale": 2, "bias": 1}, 2 * 128, 1024, 1024),
    ("increment", ["1"], {"step": 1}, 1, 8, 8),
    ("sum", [X, X, X], {}, 128, 2048, 2048),
    ("cast", [X], {"in_dtype": 5, "out_dtype": 4}, 0, 512 + 256, 768),
    ("dropout", [X], {"dropout_prob": 0.1}, 128, 1024 + 128, 1024),
    ("assign feed fetch memcpy lod_reset", [X], {}, 0, 1024, 1024),
    ("reshape2", [X], {"shape": [0, 4, -1]}, 0, 1024, 1024),
    ("squeeze2 unsqueeze2", ["8x1x16"], {"axes": [1]}, 0, 1024, 1024),
    ("transpose2", [X], {"axis": [1, 0]}, 0, 1024, 1024),
    ("concat", [X, X], {"axis": 1}, 0, 2048, 2048),
    ("split", [X], {"axis": 1, "sections": [4, -1], "outputs": 2}, 0, 1024, 1024),
    ("slice", [X], {"axes": [0], "starts": [0], "ends": [4]}, 0, 2 * 256, 512 + 256),
    ("gather lookup_table_v2 c_embedding", [X, ROWS], {}, 0, 32 + 2 * 256, 512 + 32 + 256),
    ("one_hot", [LABELS], {"depth": 16}, 128, 64 + 512, 576),
    ("reduce_sum reduce_mean", [X], {"dim": [1]}, 128, 512 + 32, 544),
    ("top_k", [X], {"k": 4, "outputs": 2}, 128, 4 * (512 + 128 + 256), 896),
    ("argsort", [X], {"outputs": 2}, 4 * 128, 4 * 2048 + 1024, 2048),
    ("softmax", [X], {}, 12 * 128, 1024, 1024),
    ("fused_softmax_mask_upper_triangle", ["2x8x8"], {}, 6 * 128, 1024, 1024),
    ("softmax_with_cross_entropy", [X, LABELS], {}, 12 * 128, 7 * 608 + 512, 608 + 512),
    ("layer_norm", [X, "16", "16"], {"begin_norm_axis": 1}, 8 * 128, 1152 + 8 * 8, 1152),
    ("batch_norm", [IMAGES, *"4444"], {}, 8 * 128, 1.5 * 1088 + 4 * 8, 1088),
    ("lrn", [IMAGES], {"n": 5}, 18 * 128, 1024, 1024),
    ("pool2d", [IMAGES], POOL, 128, 512 + 128, 640),
    ("conv2d", [IMAGES, "8x4x3x3"], {"paddings": [1, 1]}, 2 * 32 * 8 * 36, 2688, 2688),
    ("matmul matmul_v2", [X, "16x4"], {}, 2 * 8 * 16 * 4, 512 + 256 + 128, 896),
    ("mul", ["8x4x4", "16x4"], {"x_num_col_dims": 1}, 2 * 8 * 16 * 4, 896, 896),
    ("fill_constant assign_value", [], {"shape": [8, 16], "dtype": 5}, 128, 512, 512),
    ("fill_constant_batch_size_like", [X], {"shape": [-1, 4]}, 32, 2 * 128, 512 + 128),
    ("shape", [X], {}, 0, 2 * 16, 512 + 16),
    ("is_empty", [X], {}, 0, 2, 513),
    ("write_to_array read_from_array", [X, "1:i64"], {}, 0, 1032, 1032),
    ("sampling_id", [X], {}, 2 * 128, 512 + 64, 576),
    ("beam_search", ["4x1:i64", "4x1", "4x32:i64", "4x32"], {"outputs": 3}, 256, 1648, 1648),
    ("beam_search_decode", ["8x16:i64", X], {"outputs": 2}, 128, 3072, 3072),
    ("adam", [X, X, "1", X, X], {"outputs": 3}, 12 * 128, 7 * 512 + 4, 3588),
    ("elementwise_add_grad elementwise_sub_grad", [X, X, X], {}, 256, 3 * 512, 5 * 512),
    ("elementwise_mul_grad elementwise_div_grad", [X, X, X], {}, 256, 5 * 512, 5 * 512),
    ("dropout_grad", [X, X], {"dropout_prob": 0.1}, 256, 1024 + 128, 1536),
    ("gelu_grad", [X, X], {}, 16 * 128, 1536, 1536),
    ("square_grad", [X, X], {}, 256, 1536, 1536),
    ("softmax_grad", [X, X], {}, 24 * 128, 1536, 1536),
    ("fused_softmax_mask_upper_triangle_grad", ["2x8x8"] * 2, {}, 12 * 128, 1536, 1536),
    ("softmax_with_cross_entropy_grad", [X, LABELS, "8x1"], {}, 24 * 128, 7 * 608 + 512, 1632),
    ("layer_norm_grad", [X, "16", "16", X], {}, 16 * 128, 2 * 640 + 512 + 64, 1792),
    ("lookup_table_v2_grad c_embedding_grad", [X, ROWS, "4x16"], {}, 0, 800, 800 + 512),
    ("matmul_grad matmul_v2_grad mul_grad", [X, "16x4", "8x4"], {}, 2048, 2 * 896, 896 + 768),
    ("reduce_sum_grad reduce_mean_grad", [X, "8"], {"dim": [1]}, 256, 544, 1056),
    ("reshape2_grad", [X, "128"], {"shape": [-1]}, 0, 1024, 1536),
    ("transpose2_grad", [X, "16x8"], {"axis": [1, 0]}, 0, 1024, 1536),
]
CASES = {name: row for names, *row in COSTS for name in names.split()}


@pytest.mark.parametrize("name", CASES)
def test_flops_time_and_memory(name):
    inputs, attrs, flops, moved, held = CASES[name]
    attrs = dict(attrs)
    options = {"outputs": attrs.pop("outputs", None), "runtime": "ideal"}
    found = sw.describe_operator(f"paddle:{name}", inputs, attrs=attrs, cluster=CLUSTER, **options)
    assert not any("ignored" in warning for warning in found["warnings"])
    forward = found["cost"]["forward"]
    assert (forward["flops"], forward["memory_traffic_bytes"]) == (flops, moved)
    assert int(found["cost"]["memory_bytes"]) == held

    kernels = 2 if "matmul_grad" in found["type"] else 1
    arithmetic = flops / FLOPS_A_SECOND / (0.8 if name == "conv2d" else 1)
    seconds = kernels * LAUNCH_SECONDS + (arithmetic**3 + (moved / BYTES_A_SECOND) ** 3) ** (1 / 3)
    assert forward["compute_seconds"] == pytest.approx(seconds)


def test_each_is_listed_under_its_name_in_paddle(cli):
    listed = {alias for op in cli.json("ops")["ops"] for alias in op["aliases"]}
    assert {f"paddle:{name}" for name in CASES} <= listed
    assert len(CASES) == 60 + 20
