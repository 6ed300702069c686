"""The rules for runs. Each is a class with its own state and its own words.

To add one, subclass `Rule` and list it here. A new name also goes into `transforms/check/rules.py`.
"""

from dotgrad.producer.watch.rules.backward_failed import BackwardFailed
from dotgrad.producer.watch.rules.clipping import IdleClip, ScaledGradient
from dotgrad.producer.watch.rules.measured import DeadGradients, Drift, NoGradient, OneStep
from dotgrad.producer.watch.rules.modes import EvalMode, FrozenMoves
from dotgrad.producer.watch.rules.no_update import NotOptimized, NotStepped, Skipped, Stopped
from dotgrad.producer.watch.rules.non_finite import NonFinite
from dotgrad.producer.watch.rules.old_graphs import GrowingGraph, StaleWeights
from dotgrad.producer.watch.rules.optimizer import LearningRate, OptimizerReset
from dotgrad.producer.watch.rules.out_of_sync import OutOfSync
from dotgrad.producer.watch.rules.rule import Rule
from dotgrad.producer.watch.rules.zero_grad import Erased, LostBatches, StaleGradient

RULES: tuple[type[Rule], ...] = (
    BackwardFailed,
    NonFinite,
    OneStep,
    NoGradient,
    DeadGradients,
    Drift,
    NotOptimized,
    NotStepped,
    Skipped,
    Erased,
    LostBatches,
    Stopped,
    StaleWeights,
    LearningRate,
    StaleGradient,
    ScaledGradient,
    IdleClip,
    FrozenMoves,
    OptimizerReset,
    GrowingGraph,
    EvalMode,
    OutOfSync,
)
