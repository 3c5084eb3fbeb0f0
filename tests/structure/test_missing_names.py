"""A private name that torch has dropped disables its own feature, and says so."""

import json

from support.process import python_output


def test_each_missing_name_gives_the_same_values_or_a_clear_error():
    whole, outcomes = json.loads(python_output("tests/structure/without_names.py"))
    assert all(isinstance(values, list) for values in whole.values())
    refused = {}
    for name, features in outcomes.items():
        for feature, outcome in features.items():
            if outcome != whole[feature]:
                assert f"it has no {name.replace(':', '.')}" in outcome, (name, feature)
                refused.setdefault(name, set()).add(feature)
    assert refused["torch._C:_push_on_torch_function_stack"] == {"region"}
    assert {name: lost for name, lost in refused.items() if len(lost) > 1} == {}
