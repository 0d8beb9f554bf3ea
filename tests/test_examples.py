from tests.helpers import python


def test_train_gpt(tmp_path):
    output = python("examples/train_gpt.py", "--steps=3", f"--html={tmp_path}/plan.html")
    assert "Dearest collectives" in output and "jax.jit, same argument layouts" in output
    assert (tmp_path / "plan.html").exists()


def test_plan_llama():
    output = python("examples/plan_llama.py", "--model=8b", "--devices=7", "--batch=7")
    assert output.count("Plan for train_step on 7 devices") == 2 and "tpu-v5p" in output
