import pytest


@pytest.mark.parametrize(
    ("declared", "variable", "threads"),
    [(3, "5", 3), (None, "5,1", 5), (None, "", 0), (None, "0", 0)],
)
def test_a_job_takes_the_declared_threads_or_the_variables_or_all(
    context, monkeypatch, declared, variable, threads
):
    class Started:
        def __init__(self, command, env, **_):
            raise RuntimeError(env["OMP_NUM_THREADS"])

    monkeypatch.setenv("OMP_NUM_THREADS", variable)
    monkeypatch.setattr("okazu.prepare.job_runner.tools_python", lambda _: "python")
    monkeypatch.setattr("okazu.prepare.job_runner.Child", Started)
    with pytest.raises(RuntimeError, match=f"^{threads or len(context.hardware.cores)}$"):
        context.jobs.run("", "training.train", fix="", threads=declared)
