import sys

from gradgauge.execution import shipping


def test_code_and_named_files_travel_and_environments_and_checkpoints_do_not(tmp_path, monkeypatch):
    project, packed = tmp_path / "project", tmp_path / "packed"
    sizes = {"mine/a.py": 1, "mine/table.json": 1, ".env": 1, "venv/pyvenv.cfg": 1}
    sizes |= dict.fromkeys(("checkpoint.pt", "inputs.pt"), 20_000_000)
    for name, size in sizes.items():
        (project / name).parent.mkdir(parents=True, exist_ok=True)
        (project / name).write_bytes(bytes(size))
    (project / "mine/loop").symlink_to(project)
    (project / "mine/dangling").symlink_to("nowhere")
    monkeypatch.chdir(project)
    shipping.pack(packed, [".", "inputs.pt"])
    files = {file.name for file in (packed / "files").rglob("*") if file.is_file()}
    assert files == {"a.py", "table.json", "inputs.pt"}
    assert (packed / "gradgauge/engine.py").is_file()


def test_without_ray_the_flag_names_the_extra(gradgauge, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "ray", None)
    finished = gradgauge("verify", "--routine=mode", "--ray=auto", cwd=tmp_path)
    assert finished.status == 2
    assert '".[ray]"' in finished.err
