"""Turns records into samples under a config, through the encode_records probe."""

import json
import subprocess

import places


def encode_all(folder, cases):
    """Each case has a `model`, its `records`, the keys of its one `dataset`, and any other keys of a config."""
    requests = []
    for index, case in enumerate(cases):
        settings = dict(case)
        request = {key: settings.pop(key) for key in ("model", "records", "vocab_size") if key in settings}
        dataset = {"path": "some/data"} | settings.pop("dataset", {})
        config = folder / f"config-{index}.yaml"
        config.write_text(json.dumps({"base_model": "m", "datasets": [dataset]} | settings, ensure_ascii=False))
        requests.append({"config": config, "records": []} | request)
    file = folder / "cases.json"
    file.write_text(json.dumps(requests, default=str))
    return json.loads(subprocess.run([places.probe("encode_records"), file], check=True, stdout=subprocess.PIPE).stdout)


def encode(folder, model, records, **settings):
    """The outcome of one case, which must succeed."""
    [outcome] = encode_all(folder, [{"model": model, "records": records} | settings])
    assert "error" not in outcome, outcome["error"]
    return outcome
