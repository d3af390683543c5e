"""`batchspec check`."""

from tests.decoding.models import build, tokenizer


def saved(folder, family):
    build(family).save_pretrained(folder / family)
    tokenizer().save_pretrained(folder / family)
    return folder / family


def sections(text):
    found = {}
    for line in text.splitlines():
        name, _, value = line.partition(":")
        if line.startswith(" "):
            found[next(reversed(found))][name.strip()] = value.strip()
        else:
            found[name] = {"is": value.strip()}
    return found


def test_it_gives_a_reason_for_each_thing_that_a_model_does_not_get(command, tmp_path):
    run = command(
        "check", "--target", saved(tmp_path, "lfm2"), "--draft", saved(tmp_path, "bloom"), "--device", "cpu"
    )
    assert run.status == 0
    target, draft = sections(run.out).values()
    assert target == {
        "is": "Lfm2ForCausalLM, float32 on cpu",
        "layout": "ragged",
        "backend": "cpu for attention, cpu for linear, cpu for state",
        "graphs": "no, because it is on the cpu",
        "prefix sharing": "no, because its recurrent state cannot be taken from the middle of another row",
        "exact": "yes, with --exact",
    }
    assert draft["layout"] == "aligned, because its forward takes no position_ids"
    assert draft["prefix sharing"].startswith("only between equal prompts")
    assert (draft["int8"], draft["native forward"]) == ("yes", "no, because its layout is aligned")


def test_it_names_the_layer_that_is_not_exact(command, tmp_path):
    flags = "check", "--target", saved(tmp_path, "qwen3_moe"), "--draft", "ngram", "--device", "cpu"
    found = sections(command(*flags).out)
    assert found["target"]["exact"].startswith("no, because model.layers.0.mlp.experts")
    assert found["target"]["prefix sharing"] == "yes" and found["draft"] == {"is": "ngram"}


def test_it_says_whether_each_model_takes_images(command, vision_model, target):
    found = sections(command("check", "--target", vision_model, "--draft", target, "--device", "cpu").out)
    assert found["target"]["images"] == "yes"
    assert found["draft"]["images"] == "no, because it has no token that stands for an image"


def test_a_refused_model_ends_it_with_the_reason(command, tmp_path):
    run = command("check", "--target", saved(tmp_path, "mamba"), "--device", "cpu")
    assert run.status == 2 and "recurrent or other state" in run.err
