"""Number types with bounds. A setting that is annotated with one refuses values outside them."""

from typing import Annotated

from annotated_types import Ge, Gt, Interval

MAX_COUNT = 10**15
Count = Annotated[int, Interval(ge=0, le=MAX_COUNT)]
PositiveCount = Annotated[int, Interval(ge=1, le=MAX_COUNT)]
TwoOrMore = Annotated[int, Interval(ge=2, le=MAX_COUNT)]
BatchSize = Annotated[int, Interval(ge=1, le=10**6)]
Width = Annotated[int, Interval(ge=1, le=8192)]
Layers = Annotated[int, Interval(ge=1, le=32)]
Share = Annotated[float, Interval(ge=0, le=1)]
PositiveShare = Annotated[float, Interval(gt=0, le=1)]
Positive = Annotated[float, Gt(0)]
NonNegative = Annotated[float, Ge(0)]
