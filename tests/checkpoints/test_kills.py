"""A killed rank ends the other with an error, and the last checkpoint resumes."""

import json

from support.process import python_output


def test_kill_and_resume(tmp_path):
    output = python_output("tests/checkpoints/kills.py", str(tmp_path))
    jobs = json.loads(output.splitlines()[-1])  # In torch 2.9, gloo prints there too.

    (survivor,) = jobs["in a step"]["logs"]
    assert "error:" in survivor and "saved step 3" in survivor
    (survivor,) = jobs["in a save"]["logs"]
    assert "error: cannot save the checkpoint" in survivor and "another rank has ended" in survivor
    assert len(jobs["in a save"]["files"]) == 2
    assert all(job["seconds"] < 120 for job in jobs.values())  # None needed the timeout.

    assert jobs["resumed"]["files"] == ["run.ckpt"]
    assert all("starts after step 6" in log for log in jobs["resumed"]["logs"])
    (ending,) = {log.splitlines()[-1] for n in ("straight", "resumed") for log in jobs[n]["logs"]}
    assert ending.startswith("finished with weights")
