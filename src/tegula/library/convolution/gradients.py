"""The convolutions' gradients. An op gives each of the image, the filter and the features from the others."""

from collections.abc import Sequence
from typing import Any

from tegula.library.convolution.geometry import ConvolutionOptions, Roles
from tegula.library.operators import Backward, Framework
from tegula.library.rules import derived_config, type_name, working_type

_MADE_BY = {
    "image": ("conv_bprop", "features", "filter"),
    "filter": ("conv_wgrad", "image", "features"),
    "features": ("conv", "image", "filter"),
}


def convolution_gradient(roles: Roles, given: Backward) -> Sequence[Any]:
    framework = given.framework
    working = working_type(given.inputs[0])
    arrays = [framework.convert(each, working) for each in (*given.inputs[:2], *given.gradients)]
    by_role = dict(zip(roles, arrays, strict=True))
    options = given.options._replace(config=derived_config(given.options.config), output_padding=0, derived=True)

    def gradient_of(place: int, like: Any) -> Any:
        if place == 2:
            return framework.convert(_channel_sums(framework, arrays[2]), type_name(like))
        name, first, second = _MADE_BY[roles[place]]
        out_dtype = "float32" if given.widens and place == 1 else None
        own = options._replace(shape=tuple(like.shape), out_dtype=out_dtype)
        [found] = framework.call(name, (by_role[first], by_role[second]), own)
        return framework.convert(found, out_dtype or type_name(like))

    return [gradient_of(place, like) if given.wanted[place] else None for place, like in enumerate(given.inputs)]


def _channel_sums(framework: Framework, image: Any) -> Any:
    """The gradient of a filter of one tap over an image of ones, which sums in any layout without a copy."""
    batch, channels, *sides = image.shape
    ones = framework.full((batch, 1, *sides), 1, image)
    options = ConvolutionOptions(precision="highest", shape=(channels, 1, *[1] * len(sides)))
    return framework.call("conv_wgrad", (ones, image), options)[0].reshape(channels)
