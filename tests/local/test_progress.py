"""What a person is told of a manifest that was written for a cluster."""

from blockswarm_operator.spec import Spec
from blockswarm_server.local.progress import ignored_fields


def test_a_calibrations_template_is_named_among_the_ignored_fields():
    def note(**calibration):
        quantization = {"type": "int4", "calibration": {"dataset": "/data", **calibration}}
        return ignored_fields(Spec.model_validate({"model": {"name": "org/model"}, "quantization": quantization}))

    assert note() is None
    assert note(template={"spec": {"nodeName": "big"}}) == "Ignored outside Kubernetes: pod templates"
