"""Each field of JobOptions and SearchOptions is a flag, a key of a batch's job and a keyword."""

from concurrent import futures

import grpc
import pytest
from bare_client import SERVICE, message, request_of
from batches import Batch, job
from callers import SMALL
from checkout import ROOT
from google.protobuf import message_factory
from google.protobuf.descriptor import FieldDescriptor

import shardwright as sw

PARTS = {"options": "JobOptions", "search": "SearchOptions"}


def flag_of(field):
    pool = field.file.pool
    options = message_factory.GetMessageClass(
        pool.FindMessageTypeByName("google.protobuf.FieldOptions")
    ).FromString(field.GetOptions().SerializeToString())
    return options.Extensions[pool.FindExtensionByName("shardwright.v1.flag")]


def sample(field, flag):
    """A value as Python or JSON gives it, as the command line does, and as the field holds it."""
    text = field.type == FieldDescriptor.TYPE_STRING
    if field.type == FieldDescriptor.TYPE_BOOL:
        return True, [None], True
    if field.enum_type:
        last = field.enum_type.values[-1]
        name = last.name.removeprefix(field.enum_type.values[0].name.removesuffix("UNSPECIFIED"))
        return name.lower(), [name.lower()], last.number
    if field.message_type:
        return {"a": 2, "b": 3}, ["a=2", "b=3"], {"a": 2, "b": 3}
    if flag.syntax == flag.SYNTAX_SIZE:
        return "3GiB", ["3GiB"], 3 << 30
    if flag.syntax == flag.SYNTAX_TOKENS:
        return 3e9, ["3B"], 3e9
    if flag.syntax == flag.SYNTAX_MESH:
        return [2, 3], ["2x3"], [2, 3]
    if flag.syntax == flag.SYNTAX_LIST:
        items = ["2", "3"] if text else [2, 3]
        return items, ["2,3"], items if field.is_repeated else "2,3"
    one = 'a "b"' if text else 0.1 if field.type == FieldDescriptor.TYPE_DOUBLE else 3
    return ([one] * 2, [one] * 2, [one] * 2) if field.is_repeated else (one, [one], one)


@pytest.fixture
def recorder():
    """A server that keeps each request for a plan, and refuses it."""
    requests = []

    def record(request, context):
        requests.append(message("StreamPlanRequest").FromString(request).request)
        context.abort(grpc.StatusCode.INVALID_ARGUMENT, "recorded")

    methods = {
        "StreamPlan": grpc.unary_stream_rpc_method_handler(record),
        "ListOps": grpc.unary_unary_rpc_method_handler(lambda *_: b""),
    }
    server = grpc.server(futures.ThreadPoolExecutor(2))
    server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler(SERVICE, methods)])
    address = f"127.0.0.1:{server.add_insecure_port('127.0.0.1:0')}"
    server.start()
    yield address, requests
    server.stop(0).wait()


@pytest.mark.parametrize("part", PARTS)
def test_each_option_reaches_its_field_in_all_three_ways(part, cli, recorder, tmp_path):
    address, requests = recorder
    batch, kind = Batch(cli, tmp_path), message(PARTS[part])
    shown = " ".join(cli.run("plan --help").stdout.split())
    for field in kind.DESCRIPTOR.fields:
        flag = flag_of(field)
        assert flag.help, f"{field.name} has no (flag) with help"
        assert flag.help in shown
        name = flag.name or field.name.replace("_", "-")
        value, texts, held = sample(field, flag)
        words = [f"--{name}" if text is None else f"--{name}={text}" for text in texts]
        # The client builds multi-token prediction into the graph, so that needs a config.
        model = str(ROOT / "examples/gpt2.json" if name == "mtp" else SMALL["model"])
        requests[:] = [request_of("plan", model, "--cluster=8xH100", *words)]
        batch.write(job("a", model=model, **{name: value}))
        assert batch.jobs("--server", address, code=1)[0]["error"] == "recorded"
        with pytest.raises(sw.BadInputError, match="recorded"):
            sw.plan(**SMALL | {"model": model}, server=address, **{name.replace("-", "_"): value})
        assert [getattr(each, part) for each in requests] == [kind(**{field.name: held})] * 3


def test_a_keyword_that_is_no_flag_of_the_verb_is_a_type_error_that_names_it():
    for function, keyword in [
        (sw.plan, "colour"),
        (sw.plan, "output"),
        (sw.scaling, "mesh"),
        (sw.evaluate, "gap"),
    ]:
        with pytest.raises(TypeError, match=rf"{function.__name__}\(\) has no keyword '{keyword}'"):
            function(**SMALL, **{keyword: 1})


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("--batch 0", "--batch is '0'; give a whole number from 1"),
        ("--seed=-1", "--seed is '-1'; give a whole number from 0"),
        ("--nic-gbps 0", "--nic-gbps is 0; give a positive number"),
        (
            "--optimizer lion",
            "--optimizer is 'lion'; use adamw, sgd, muon, adafactor or adamw-8bit",
        ),
        ("--dim time", "--dim is 'time'; write NAME=N"),
        ("--dim t=1 --dim t=2", "--dim 't' is given twice"),
        ("--dim t=0", "--dim t is '0'"),
        ("--mesh 2x", "--mesh: '2x' is not a mesh"),
        ("--memory 0", "--memory: '0' is not a positive size"),
    ],
)
def test_a_bad_value_names_its_flag(cli, flags, words):
    assert words in cli.error("plan examples/mlp.json --cluster 8xH100", flags)
