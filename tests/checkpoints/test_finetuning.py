"""`Trainer`, TRL and `peft` do to a converted model what they do to the original."""

import copy
import pickle

import peft
import pytest
import tokenizers
import torch
import transformers as hf

import netdsl
from tests.checkpoints.test_pretrained import CASES
from tests.checkpoints.test_to_transformers import EXAMPLES, edited, inputs_for, llama, original  # noqa: F401

# ruff: noqa: F811

NECK = "scores = ", 'h = dropout(0.0)\nh + linear(h, width, name="neck")\nscores = '
TEXTS = [" ".join(f"w{(3 * row + 5 * step) % 28}" for step in range(3 + row % 5)) for row in range(8)]


@pytest.fixture
def tokenizer():
    words = ["<s>", "<pad>", "</s>", *(f"w{number}" for number in range(28))]
    inner = tokenizers.Tokenizer(
        tokenizers.models.WordLevel({word: n for n, word in enumerate(words)}, "<s>")
    )
    inner.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    return hf.PreTrainedTokenizerFast(tokenizer_object=inner, pad_token="<pad>", eos_token="</s>")


def arguments(folder, kind=hf.TrainingArguments, **more):
    usual = {
        "max_steps": 2,
        "per_device_train_batch_size": 2,
        "gradient_accumulation_steps": 2,
        "optim": "sgd",
    }
    quiet = {"use_cpu": True, "report_to": [], "disable_tqdm": True, "bf16": False, "save_strategy": "no"}
    return kind(str(folder), **usual | quiet | {"learning_rate": 0.1} | more)


def trainer(model, tokenizer, folder, **more):
    rows, collator = (
        [tokenizer(text) for text in TEXTS],
        hf.DataCollatorForLanguageModeling(tokenizer, mlm=False),
    )
    return hf.Trainer(model, arguments(folder, **more), collator, train_dataset=rows, eval_dataset=rows)


def both(folder):
    return netdsl.to_transformers(netdsl.from_pretrained(folder)), hf.AutoModelForCausalLM.from_pretrained(
        folder
    )


def assert_alike(ours, theirs):
    torch.testing.assert_close(dict(ours.state_dict()), dict(theirs.state_dict()), rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("checkpointing", [None, {"use_reentrant": True}])
def test_trainer_takes_the_same_steps_under_gradient_accumulation(llama, tokenizer, tmp_path, checkpointing):
    ours, theirs = both(llama)
    with_labels, runs = [], []
    ours.netdsl_model.register_forward_pre_hook(
        lambda model, args, named: with_labels.append("labels" in named), with_kwargs=True
    )
    ours.model.layers[0].self_attn.q_proj.register_forward_hook(lambda *given: runs.append(1))
    more = {"gradient_checkpointing": bool(checkpointing), "gradient_checkpointing_kwargs": checkpointing}
    first, second = (trainer(model, tokenizer, tmp_path, **more) for model in (ours, theirs))
    assert first.train().training_loss == pytest.approx(second.train().training_loss, rel=1e-4)
    assert with_labels == [True] * 4
    assert len(runs) == (8 if checkpointing else 4)
    assert_alike(ours, theirs)
    assert first.evaluate()["eval_loss"] == pytest.approx(second.evaluate()["eval_loss"], rel=1e-4)


@pytest.mark.parametrize("is_changed", [False, True])
def test_training_resumes_from_a_checkpoint(llama, tokenizer, tmp_path, is_changed):
    def new():
        torch.manual_seed(0)
        return netdsl.to_transformers(edited(llama, *NECK, skip=["neck"]) if is_changed else edited(llama))

    whole, resumed, ids = new(), new(), torch.tensor([[3, 4]])
    more = {"optim": "adamw_torch", "save_strategy": "steps", "save_steps": 1, "neftune_noise_alpha": 1e-9}
    trainer(whole, tokenizer, tmp_path, **more).train()
    trainer(resumed, tokenizer, tmp_path, **more).train(resume_from_checkpoint=str(tmp_path / "checkpoint-1"))
    assert_alike(resumed, whole)
    last, expected = tmp_path / "checkpoint-2", whole.eval()(ids).logits
    if is_changed:
        torch.testing.assert_close(netdsl.restore(last / "model.safetensors").eval()(ids), expected)
        assert not (last / "config.json").exists()
    else:
        torch.testing.assert_close(hf.AutoModelForCausalLM.from_pretrained(last)(ids).logits, expected)


@pytest.mark.parametrize(
    ("case", "more", "adapts"),
    [
        ("llama", {}, False),
        ("gemma2", {"packing": True, "max_length": 12}, False),
        ("llama linear", {"padding_free": True, "max_length": None}, True),
    ],
)
def test_trl_takes_the_same_steps(case, more, adapts, tokenizer, tmp_path):
    import datasets
    import trl

    models = original(tmp_path, case), netdsl.to_transformers(netdsl.from_pretrained(tmp_path))
    for model in models:
        adapter = (
            peft.LoraConfig(task_type="CAUSAL_LM", target_modules=["q_proj", "up_proj"]) if adapts else None
        )
        rows = datasets.Dataset.from_dict({"text": TEXTS})
        config = arguments(tmp_path / "out", trl.SFTConfig, **more)
        trl.SFTTrainer(
            model, config, train_dataset=rows, processing_class=tokenizer, peft_config=adapter
        ).train()
    assert_alike(*models)
    assert adapts or not torch.equal(models[1].lm_head.weight, original(tmp_path, case).lm_head.weight)


@pytest.mark.parametrize(
    ("case", "more", "optimize"),
    [
        ("mixtral", {}, False),
        ("qwen2_moe", {"gradient_checkpointing": False}, True),
        ("qwen3_moe", {"padding_free": True, "max_length": None}, False),
    ],
)
def test_trl_balances_the_experts_of_an_edited_model(case, more, optimize, tokenizer, tmp_path):
    import datasets
    import trl

    theirs = original(tmp_path, case)
    neck = "scores = ", 'h = dropout(0.0)\nh + 0 * linear(h, width, name="neck")\nscores = '
    ours = netdsl.to_transformers(edited(tmp_path, *neck, family=case, skip=["neck"], optimize=optimize))
    assert type(ours) is not type(theirs)
    for model in (ours, theirs):
        rows = datasets.Dataset.from_dict({"text": TEXTS})
        config = arguments(tmp_path / "out", trl.SFTConfig, router_aux_loss_coef=2.0, **more)
        trl.SFTTrainer(model, config, train_dataset=rows, processing_class=tokenizer).train()
    tables = (model.get_input_embeddings().weight for model in (ours, theirs))
    torch.testing.assert_close(*tables, rtol=1e-4, atol=1e-5)
    ids = torch.tensor([[3, 4]])
    with pytest.raises(ValueError, match="asks for a balancing loss"):
        ours.train()(ids, labels=ids, output_router_logits=True)


def test_a_balancing_loss_that_trl_would_leave_out_is_refused_in_training(llama):
    experts = "scores = ", 'h, router = moe(4, 8, return_logits=True, name="neck")\nscores = '
    loss = "[:, 1:])", "[:, 1:]) + balancing_loss(router, 2)"
    model = edited(llama, *experts, "linear(bias", "linear(h, bias", *loss, skip=["neck"])
    model, ids = netdsl.to_transformers(model), torch.tensor([[3, 4]])
    assert model.base_model(ids).last_hidden_state.shape == (1, 2, 16)
    with pytest.raises(ValueError, match="leave out the program's `balancing_loss`"):
        model.train().base_model(ids)


def test_a_head_that_trl_would_misread_is_refused(llama):
    model = netdsl.to_transformers(edited(llama, "logits = scores", "logits = 30 * tanh(scores / 30)"))
    with pytest.raises(ValueError, match="apply the model's head itself"):
        model.base_model(torch.tensor([[3, 4]]))


@pytest.mark.parametrize(
    ("case", "targets", "task"),
    [
        ("llama", ["q_proj", "v_proj", "gate_proj", "down_proj"], "CAUSAL_LM"),
        ("llama linear", ["lm_head", "o_proj"], "CAUSAL_LM"),
        ("qwen3", "all-linear", "CAUSAL_LM"),
        ("gpt2", None, "CAUSAL_LM"),
        ("phi3", ["qkv_proj", "gate_up_proj"], "CAUSAL_LM"),
        ("BertForSequenceClassification", None, "SEQ_CLS"),
    ],
)
@torch.no_grad()
def test_an_adapter_moves_both_ways(case, targets, task, tmp_path):
    def converted():
        return netdsl.to_transformers(netdsl.from_pretrained(tmp_path))

    inputs = inputs_for(theirs := original(tmp_path, case))
    plain = theirs(**inputs).logits
    for source, target in ((converted(), copy.deepcopy(theirs)), (theirs, converted())):
        config = peft.LoraConfig(task_type=task, target_modules=targets, init_lora_weights=False, r=2)
        adapted = peft.get_peft_model(source, config).eval()
        adapted.save_pretrained(tmp_path / "adapter", save_embedding_layers=False)
        expected = adapted(**inputs).logits
        assert not torch.allclose(expected, plain, atol=1e-2)
        loaded = peft.PeftModel.from_pretrained(target, tmp_path / "adapter")
        torch.testing.assert_close(loaded(**inputs).logits, expected, rtol=0, atol=1e-3)
    netdsl.save_pretrained(loaded.merge_and_unload(), tmp_path / "merged")
    merged = getattr(hf, type(theirs).__name__).from_pretrained(tmp_path / "merged")
    torch.testing.assert_close(merged(**inputs).logits, expected, rtol=0, atol=1e-3)


@torch.no_grad()
def test_the_usual_calls_give_the_usual_results(llama):
    (ours, theirs), ids = both(llama), torch.randint(2, 31, (2, 6))
    mask = (torch.arange(6) >= torch.tensor([[0], [2]])).long()
    labels = ids.masked_fill(torch.arange(6) < 3, -100)
    for training in (False, True):
        found, expected = (model.train(training)(ids, mask, labels=labels) for model in (ours, theirs))
        torch.testing.assert_close(found.loss, expected.loss)
        torch.testing.assert_close(found.logits[mask.bool()], expected.logits[mask.bool()])
    embedded = theirs.get_input_embeddings()(ids)
    torch.testing.assert_close(ours.eval()(inputs_embeds=embedded).logits, theirs.eval()(ids).logits)
    for beams in (1, 2):
        options = {"attention_mask": mask, "max_new_tokens": 4, "num_beams": beams}
        assert torch.equal(ours.generate(ids, **options), theirs.generate(ids, **options))
        options["attention_mask"] = torch.ones_like(mask)
        assert torch.equal(ours.generate(ids, **options), theirs.generate(ids, **options))
    lengths = []
    with ours.model.norm.register_forward_hook(lambda layer, args, result: lengths.append(result.shape[1])):
        ours.generate(ids, max_new_tokens=3)
    assert lengths[1:] == [1, 1]
    torch.testing.assert_close(copy.deepcopy(ours)(ids).logits, theirs(ids).logits)


def test_a_batch_without_labels_adds_nothing(llama):
    model, ids = both(llama)[0].train(), torch.tensor([[3, 4]])
    loss = model(ids, labels=torch.full_like(ids, -100), num_items_in_batch=5).loss
    loss.backward()
    assert loss == 0
    assert not any(weight.grad.any() for weight in model.parameters())


def test_a_programs_own_loss_is_used(llama):
    net = edited(llama, "loss = cross_entropy(", "loss = 2 * cross_entropy(")
    ids, theirs = torch.tensor([[3, 4, 9]]), both(llama)[1]
    found = netdsl.to_transformers(net)(ids, labels=ids)
    torch.testing.assert_close(
        (found.loss, found.logits), (2 * theirs(ids, labels=ids).loss, theirs(ids).logits)
    )


def test_networks_of_no_family_train_too(tokenizer, tmp_path):
    source = "input: int64[B, T]\nembedding(31, 8)\nattention(2, causal=True, rope=True)\nlinear(31)"
    model, ids = netdsl.loads(source).build(), torch.tensor([[1, 1, 3, 4, 5]])
    converted = netdsl.to_transformers(model)
    expected = torch.nn.functional.cross_entropy(model(ids[:, 2:])[0, :-1], ids[0, 3:])
    torch.testing.assert_close(
        converted(ids, ids != 1, labels=ids.masked_fill(ids == 1, -100)).loss, expected
    )
    fitting = trainer(converted, tokenizer, tmp_path, max_steps=4)
    before = fitting.evaluate()["eval_loss"]
    fitting.train()
    assert fitting.evaluate()["eval_loss"] < before

    model, images = netdsl.loads("input: [B, 1, 2, 2]\nflatten()\nlinear(3)").build(), torch.randn(4, 1, 2, 2)
    rows = [{"pixel_values": image, "labels": number % 3} for number, image in enumerate(images)]
    found = hf.Trainer(netdsl.to_transformers(model), arguments(tmp_path)).predict(rows)
    expected = torch.nn.functional.cross_entropy(model(images), torch.tensor([0, 1, 2, 0]))
    assert found.metrics["test_loss"] == pytest.approx(expected.item())
    torch.testing.assert_close(torch.tensor(found.predictions), model(images))


@pytest.mark.checkpoints
def test_the_guides_round_trip(tmp_path, monkeypatch):
    page = (EXAMPLES.parent / "docs/finetuning.md").read_text()
    monkeypatch.chdir(tmp_path)
    names = {}
    exec(page.split("```python\n")[1].split("```")[0], names)
    ids = names["prompt"].input_ids
    torch.testing.assert_close(names["tuned"](ids).logits, names["model"].eval()(ids), rtol=0, atol=1e-3)


@pytest.mark.parametrize(
    ("case", "options"),
    [
        ("BertForSequenceClassification", {"task_type": "SEQ_CLS"}),
        ("gpt2", {"modules_to_save": ["mlp", "wte"], "fan_in_fan_out": True}),
        ("llama linear", {"modules_to_save": ["embed_tokens", "lm_head"]}),
    ],
)
@torch.no_grad()
def test_layers_that_peft_trains_whole_reach_the_model(case, options, tmp_path):
    theirs, model = original(tmp_path / "in", case), netdsl.from_pretrained(tmp_path / "in")
    adapted = peft.get_peft_model(netdsl.to_transformers(model), peft.LoraConfig(r=2, **options)).eval()
    for weight in adapted.parameters():
        weight += 0.3 * weight.requires_grad * torch.randn_like(weight)
    ids = torch.tensor([[3, 4, 9]])
    expected = adapted(input_ids=ids).logits
    for unmerged in (model, adapted, adapted.get_base_model()):
        with pytest.raises(ValueError, match=r"[Mm]erge"):
            netdsl.save_pretrained(unmerged, tmp_path / "out")
    adapted.merge_and_unload()
    netdsl.save_pretrained(model, tmp_path / "out")
    for found in (model(ids), type(theirs).from_pretrained(tmp_path / "out")(ids).logits):
        torch.testing.assert_close(found, expected, rtol=0, atol=1e-3)


def test_an_edited_loss_or_dropout_is_not_left_to_the_class(tmp_path):
    theirs, ids = original(tmp_path, "gpt2"), torch.tensor([[3, 4, 9]])
    model = edited(tmp_path, "loss = cross_entropy(", "loss = 2 * cross_entropy(", family="gpt2")
    found = netdsl.to_transformers(model)(ids, labels=ids, logits_to_keep=1)
    torch.testing.assert_close(found.loss, 2 * theirs(ids, labels=ids).loss)
    torch.testing.assert_close(found.logits, theirs(ids, logits_to_keep=1).logits)
    model = edited(tmp_path, "logits = scores", "logits = dropout(scores, 0.5)", family="gpt2")
    assert (netdsl.to_transformers(model).train()(ids).logits == 0).any()


@pytest.mark.parametrize("case", ["mixtral", "vit"])
def test_training_resumes_where_published_keys_are_not_those_in_memory(case, tmp_path):
    given = inputs_for(original(tmp_path, case))
    ((name, batch),) = given.items()
    rows = [{name: row, "labels": row if name == "input_ids" else 1} for row in batch]
    models = [netdsl.from_pretrained(tmp_path) for _ in range(2)]
    for model, start in zip(models, (None, str(tmp_path / "checkpoint-1")), strict=True):
        options = arguments(tmp_path, save_strategy="steps", save_steps=1)
        hf.Trainer(netdsl.to_transformers(model), options, train_dataset=rows).train(start)
    assert_alike(*models)
    assert_alike(netdsl.from_pretrained(tmp_path / "checkpoint-2"), models[0])
    back = getattr(hf, CASES[case][0]).from_pretrained(tmp_path / "checkpoint-2")
    torch.testing.assert_close(back(batch).logits, models[0](batch), rtol=0, atol=1e-3)


def test_a_copy_of_an_instance_saves_and_changes_only_itself(tmp_path):
    theirs, model = original(tmp_path / "in", "gpt2"), netdsl.from_pretrained(tmp_path / "in")
    converted, ids = netdsl.to_transformers(model), torch.tensor([[3, 4]])
    for other in (copy.deepcopy(converted), pickle.loads(pickle.dumps(converted))):
        other.lm_head = torch.nn.Linear(12, 31, bias=False)
        other.save_pretrained(tmp_path / "out")
        assert torch.equal(netdsl.from_pretrained(tmp_path / "out").n4.weight, other.lm_head.weight)
    torch.testing.assert_close(model(ids), theirs(ids).logits)
