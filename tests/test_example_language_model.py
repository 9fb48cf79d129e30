from tests.example_runs import run_example


def test_every_head_learns_a_text_in_several_scripts(tmp_path):
    (tmp_path / "text.txt").write_text("Каждый день, every day: नमस्ते 猫が好き。\n" * 1500, encoding="utf-8")
    heads = ["tree", "huffman", "nce", "sampled", "negative", "exact", "adaptive"]
    options = [
        "--text",
        tmp_path / "text.txt",
        "--plot",
        tmp_path / "plot.png",
        "--negatives",
        "8",
        "--epochs",
        "6",
    ]
    output = run_example("language_model", *options, "--head", *heads)
    table = {row.split()[0]: float(row.split()[1]) for row in output.splitlines()[-8:]}
    assert list(table) == [*heads, "full"] and all(table[head] < 1.2 for head in heads)
    assert "every day : नमस्ते 猫 が" in output and (tmp_path / "plot.png").read_bytes().startswith(b"\x89PNG")
