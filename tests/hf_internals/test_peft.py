"""What mixprec relies on in peft, beyond its documentation."""

import peft
from torch import nn

from mixprec._hf.adapters import adapters_in


def test_the_adapters_are_exactly_what_peft_trains():
    base = nn.ModuleDict({"inner": nn.Linear(2, 2), "head": nn.Linear(2, 2)})
    config = peft.LoraConfig(r=1, target_modules=["inner"], modules_to_save=["head"])
    model = peft.get_peft_model(base, config)
    found = {x for module in adapters_in(model) for x in module.parameters()}
    assert len(found) == 4 and found == {x for x in model.parameters() if x.requires_grad}
