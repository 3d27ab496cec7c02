import json

import pytest
import yaml

from tests.harness.commands import okazu, refusal


@pytest.mark.suite("slow")
def test_deploy_replaces_the_dashboard_and_alerts_unless_they_were_edited(stub_bento, tmp_path):
    command, file = [stub_bento[0], "deploy", "compose", "--out", tmp_path], "dashboard.json"
    for name in ("first", "second"):
        okazu(*command, "--name", name)
        assert json.loads((tmp_path / file).read_text())["title"] == f"okazu: {name}"
        [group] = yaml.safe_load((tmp_path / "alerts.yaml").read_text())["groups"]
        assert group["name"] == f"okazu-{name}"
    (tmp_path / file).write_text((tmp_path / file).read_text().replace("now-3h", "now-1h"))
    assert f"{file} has edits of yours" in refusal(*command)
