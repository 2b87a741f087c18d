"""The trainer against PyTorch's autograd, AdamW and Muon, and against transformers' Mixtral."""

import json
import re
from dataclasses import replace

import numpy as np
import pytest
import torch
from safetensors import safe_open
from safetensors.numpy import load_file, save_file
from torch.nn.functional import cross_entropy
from transformers import AutoConfig, MixtralForCausalLM

from compare import relative_errors
from conftest import SMALL, assert_close, evaluate, trainer
from lib.architecture import Architecture
from lib.hf_families import to_config
from lib.hf_names import mixtral_state
from lib.trainer_io import ROOT, ToolError, read_tensors
from reference import Model, Options, muon, under

# Some inputs take any fp32 trainer, PyTorch's too, 1e-4 from float64 in ten steps. These stay near 1e-5 or
# under. If a new case does not, first see how far Model(path, torch.float32) drifts on it. A row that
# starts with a doubled letter has two equal tokens, and if an expert has room for one, rounding picks it.
CASES = {
    "default": {},
    "dense": {"experts": 1, "tie-embeddings": "yes"},
    "top-1": {"top-k": 1, "aux-weight": 0.5, "z-weight": 0.1, "clip": 0},
    "every-expert": {"top-k": 4, "renormalize": "no", "weight-decay": 2},
    "gelu": {"expert-type": "gelu", "shared-experts": 2, "clip": 0.1},
    "grouped-heads": {"heads": 6, "kv-heads": 2, "rope-theta": 50, "norm-eps": 0.01},
    "shared": {"shared-experts": 1},
    "drop-by-gate": {"capacity-factor": 0.7, "grad-accum": 2, "aux-weight": 0.3},
    "drop-by-position": {"capacity-factor": 1.1, "drop-order": "position", "experts": 6},
    "drop-gelu": {"capacity-factor": 0.5, "expert-type": "gelu", "top-k": 1},
    "sigmoid": {"gate": "sigmoid", "aux-weight": 0.5, "z-weight": 0.1, "experts": 7, "top-k": 3},
    "sigmoid-raw": {"gate": "sigmoid", "renormalize": "no", "capacity-factor": 1},
    "bias-balancing": {"bias-rate": 0.02, "aux-weight": 0, "grad-accum": 2, "capacity-factor": 1},
    "expert-choice": {"routing": "expert", "grad-accum": 3, "aux-weight": 0.2},
    "expert-choice-sigmoid": {"routing": "expert", "gate": "sigmoid", "capacity-factor": 0.6, "seq-len": 11},
    "aux-by-sequence": {"aux-scope": "sequence", "aux-weight": 0.3, "grad-accum": 2},
    "aux-by-step": {"aux-scope": "step", "aux-weight": 0.5, "grad-accum": 2},
    "head-size": {"heads": 5, "kv-heads": 1, "head-size": 14},
    "gate-scale": {"gate-scale": 2, "renormalize": "no"},
    "like-deepseek": {"layers": 3, "dense-layers": 1, "dense-dim": 70, "shared-experts": 1}
    | {"gate": "sigmoid", "gate-scale": 2.5, "bias-rate": 0.02},
    "muon-dense-layer": {"optimizer": "muon", "muon-experts": "no", "dense-layers": 1, "head-size": 10},
    "many-tiles": {"dim": 96, "expert-dim": 72, "seq-len": 150, "batch": 2, "layers": 1, "kv-heads": 1},
    "qk-norm": {"qk-norm": "yes", "heads": 6, "kv-heads": 2, "grad-accum": 2, "norm-eps": 0.01},
    "adamw-settings": {"beta1": 0.7, "beta2": 0.99, "embed-lr-scale": 3, "final-lr": 0.3},
    "muon": {"optimizer": "muon", "kv-heads": 1, "shared-experts": 2, "schedule": "wsd", "decay-share": 0.5},
    "muon-gelu": {"optimizer": "muon", "expert-type": "gelu", "muon-iterations": 2, "muon-lr-scale": 2},
    "muon-dense": {"optimizer": "muon", "muon-experts": "no", "experts": 1, "muon-iterations": 4},
    "muon-attention": {"optimizer": "muon", "muon-experts": "no", "muon-momentum": 0.5, "clip": 0.1},
    "fast": {"recipe": "fast", "windows": "random"},
}
every_case = pytest.mark.parametrize("options", CASES.values(), ids=CASES)
VARIANTS = re.findall(r'^    "(--.*)",$', (ROOT / "dev/tests/support/variants.h").read_text(), re.MULTILINE)


def make_dump(checkpoint, text, program="train_moe"):
    path = checkpoint.with_name("dump.safetensors")
    trainer("dump", {"checkpoint": checkpoint, "data": text, "out": path}, program)
    return path, {name: torch.from_numpy(array) for name, array in load_file(path).items()}


def mix(key, value):
    """The trainer's hash, which chooses where each row of a batch starts."""

    def splitmix(x):
        x = (x + 0x9E3779B97F4A7C15) % 2**64
        x = (x ^ x >> 30) * 0xBF58476D1CE4E5B9 % 2**64
        x = (x ^ x >> 27) * 0x94D049BB133111EB % 2**64
        return x ^ x >> 31

    return splitmix(splitmix(key) + value)


def batch_of(step, tokens, options):
    length, rows = options["seq-len"], options["batch"] * options.get("grad-accum", 1)
    starts = [mix(mix(1, step), row) % (len(tokens) * 9 // 10 - length) for row in range(rows)]
    windows = torch.stack([tokens[start : start + length + 1] for start in starts])
    return windows[:, :-1], windows[:, 1:]


def train_both(options, steps, checkpoint, text, program="train_moe"):
    """Checks each step's metrics. Returns the reference model, and the trainer's run folder."""
    run = checkpoint.with_name("run")
    schedule = {"steps": steps, "warmup": 3, "lr": 0.01, "length": 0, "precision": "fp32"}
    trainer("train", {"init": checkpoint, "data": text, "out": run, **schedule}, program)
    model = Model(checkpoint)
    model.o = Model(run).o
    tokens = torch.tensor(list(text.read_bytes()))
    *lines, _ = map(json.loads, (run / "metrics.jsonl").read_text().splitlines())
    assert len(lines) == steps
    for step, line in enumerate(lines, 1):
        # The checkpoint has had step 1's batch already.
        loss, routings = model.backward(*batch_of(1 + step, tokens, SMALL | options))
        assert_close(line["loss"], loss)
        assert_close(line["lr"], model.learning_rate(step))
        assert_close(line["grad_norm"], model.update(step, routings))
        for layer, micro_batches in zip(line["layers"], routings, strict=True):
            picked, kept = (torch.cat([getattr(r, key) for r in micro_batches]) for key in ("picked", "kept"))
            assert layer["load"] == picked.sum(0).tolist()
            assert_close(layer["dropped"], (picked & ~kept).sum() / picked.sum())
            assert_close(layer["unserved"], (~kept.any(1)).double().mean())
            assert_close(layer["aux"], np.mean([r.aux.item() for r in micro_batches]))
            assert_close(layer["z"], np.mean([r.z.item() for r in micro_batches]))
    return model, run


@every_case
@pytest.mark.parametrize(("program", "tolerance"), [("train_moe", 1e-4), ("train_moe_f64", 1e-10)])
def test_logits_routes_and_gradients(options, program, tolerance, make_checkpoint, text):
    path, dump = make_dump(make_checkpoint(options), text, program)
    model = Model(path, dump["logits"].dtype)
    logits, routings = model.forward(dump["inputs"][: model.o.batch], training=True)
    assert_close(dump["logits"], logits, tolerance)
    for layer, routing in enumerate(routings, model.o.dense_layers):
        assert torch.equal(dump[f"route.{layer}"], 2 * routing.picked - routing.kept.long())
        assert_close(dump[f"act.{layer}.gates"], routing.gates, tolerance)
    if options.get("capacity-factor") and "routing" not in options:
        assert any((routing.picked & ~routing.kept).any() for routing in routings)

    loss, _ = model.backward(dump["inputs"], dump["targets"])
    assert_close(dump["loss"], loss, tolerance)
    assert under("grad.", dump).keys() == model.weights.keys()
    for name, weight in model.weights.items():
        expected = weight.grad if name in model.learnt else torch.zeros_like(weight)
        assert_close(dump[f"grad.{name}"], expected, tolerance, name)


@every_case
@pytest.mark.parametrize("program", ["train_moe", "train_moe_f64"])
def test_ten_steps_and_then_eval(options, program, make_checkpoint, text):
    model, run = train_both(options, 10, make_checkpoint(options), text, program)
    saved = load_file(run / "checkpoint.safetensors")
    expected = {f"param.{name}": weight.detach() for name, weight in model.weights.items()}
    expected |= {f"muon_m.{name}": momentum for name, momentum in model.momenta.items()}
    for name in model.learnt.keys() - model.momenta.keys():
        state = model.optimizer.state[model.learnt[name]]
        expected |= {f"adam_m.{name}": state["exp_avg"], f"adam_v.{name}": state["exp_avg_sq"]}
    if options.get("aux-scope") == "step":
        expected["last_shares"] = torch.stack(list(model.last_shares.values()))
    assert expected.keys() == {name for name in saved if "router_bias" not in name or "param" in name}
    for name, tensor in expected.items():
        # AdamW magnifies the rounding of a gradient that is near its epsilon, so fp32 is judged by the norm.
        # Float64 is judged by every element, to the precision of a checkpoint.
        error, worst = relative_errors(tensor.numpy(), saved[name])
        assert error < 1e-4 if program == "train_moe" else worst < 1e-7, (name, error, worst)

    tokens, length = torch.tensor(list(text.read_bytes()[:334])), (SMALL | options)["seq-len"]
    (run / "part.txt").write_bytes(bytes(tokens.tolist()))
    logits = torch.cat([model.forward(window[None])[0] for window in tokens[:-1].split(length)])
    result = evaluate(run, run / "part.txt")
    assert result["tokens"] == len(tokens) - 1
    assert_close(result["loss"], cross_entropy(logits, tokens[1:]), 1e-5)


@pytest.mark.parametrize("variant", VARIANTS)
def test_every_variant_of_the_c_tests(variant, make_checkpoint, text):
    pairs = re.findall(r"--(\S+) ?((?!--)\S*)", variant)
    options = {name: int(value) if value.isdigit() else value or "yes" for name, value in pairs}
    model, run = train_both(options, 3, make_checkpoint(options), text, "train_moe_f64")
    for name, weight in Model(run).weights.items():
        assert_close(weight, model.weights[name], 1e-6, name)


def test_an_option_that_the_reference_lacks_is_refused(make_checkpoint):
    assert len(VARIANTS) >= 20
    metadata = read_tensors(make_checkpoint({}))[1]
    with pytest.raises(ToolError, match="softcap"):
        Options.from_metadata(metadata | {"output_options": metadata["output_options"] + ",softcap"})
    for option in ("gate", "routing", "expert-type", "optimizer"):
        with pytest.raises(ToolError, match=f"--{option} novel"):
            Options.from_metadata(metadata | {option: "novel"})


@pytest.mark.parametrize("shape", [(24, 24), (40, 16), (16, 40)])
@pytest.mark.parametrize("rounded", [True, False])
def test_muon_is_pytorchs(shape, rounded, make_checkpoint, monkeypatch):
    """PyTorch's iterates in bf16. Without that rounding, the two are the same."""
    if not rounded:
        monkeypatch.setattr(torch.Tensor, "bfloat16", torch.Tensor.clone)
    o = replace(Model(make_checkpoint({"optimizer": "muon"})).o, weight_decay=0.5)
    torch.manual_seed(0)
    start = torch.randn(shape, dtype=torch.float64) / 50
    ours, theirs, momentum = start.clone(), start.clone(), torch.zeros_like(start)
    optimizer = torch.optim.Muon([theirs], lr=0.1, weight_decay=0.5, adjust_lr_fn="match_rms_adamw")
    for _ in range(4):
        theirs.grad = torch.randn_like(start)
        muon(ours, theirs.grad, momentum, 0.1, o)
        optimizer.step()
    assert_close(ours - start, theirs - start, 0.03 if rounded else 1e-12)
    assert_close(momentum, optimizer.state[theirs]["momentum_buffer"], 1e-12)


def test_the_reference_reads_format_1():
    model = Model(ROOT / "dev/tests/programs/format1/bytes")
    assert (model.o.optimizer, model.o.qk_norm, model.momenta) == ("adamw", False, {})


def test_cutoffs_become_a_moving_average(make_checkpoint, text):
    options = {"routing": "expert", "layers": 1}
    model, run = train_both(options, 20, make_checkpoint(options), text)
    assert_close(Model(run).weights["layers.0.router_bias"], model.weights["layers.0.router_bias"])


@pytest.mark.parametrize("options", [{}, {"layers": 1, "aux-weight": 0.5}], ids=["two-layers", "with-aux"])
def test_default_model_is_mixtral(options, make_checkpoint, text):
    """transformers has no z-loss, and pools its aux loss over layers, which is ours only with one layer."""
    options = SMALL | {"kv-heads": 1, "aux-weight": 0, "z-weight": 0} | options
    path, dump = make_dump(make_checkpoint(options), text)
    architecture = Architecture.from_metadata(read_tensors(path)[1])
    config = AutoConfig.for_model(**to_config("mixtral", architecture), output_router_logits=True)
    mixtral = MixtralForCausalLM(config)
    mixtral.load_state_dict(mixtral_state(under("param.", dump), architecture))
    targets = dump["targets"].long()
    output = mixtral(input_ids=dump["inputs"], labels=targets, shift_labels=targets)
    output.loss.backward()
    assert_close(dump["logits"], output.logits.flatten(0, 1))
    gradients = mixtral_state(under("grad.", dump), architecture)
    for name, weight in mixtral.named_parameters():
        assert_close(gradients[name], weight.grad, name=name)


def test_a_checkpoint_saved_again_by_the_library_resumes(tmp_path, text):
    results = []
    for run in (tmp_path / "untouched", tmp_path / "saved-again"):
        path = run / "checkpoint.safetensors"
        trainer("train", {**SMALL, "data": text, "steps": 2, "out": run})
        if results:
            with safe_open(path, "numpy") as file:
                metadata = file.metadata()
            save_file(load_file(path), path, metadata)
        trainer("train", {"resume": run, "steps": 4})
        results.append(path.read_bytes())
    assert results[0] == results[1]
