"""The rules for runs. Each is one file with its own state and its own words.

To add one, subclass `Rule` and list it here. A new name also goes into `transforms/check/rules.py`.
"""

from dotgrad.producer.watch.rules.backward_failed import BackwardFailed
from dotgrad.producer.watch.rules.cut_off import CutOff
from dotgrad.producer.watch.rules.dead import Dead
from dotgrad.producer.watch.rules.drift import Drift
from dotgrad.producer.watch.rules.erased import Erased
from dotgrad.producer.watch.rules.eval_mode import EvalMode
from dotgrad.producer.watch.rules.frozen_moves import FrozenMoves
from dotgrad.producer.watch.rules.growing_graph import GrowingGraph
from dotgrad.producer.watch.rules.idle_clip import IdleClip
from dotgrad.producer.watch.rules.learning_rate import LearningRate
from dotgrad.producer.watch.rules.lost_batches import LostBatches
from dotgrad.producer.watch.rules.non_finite import NonFinite
from dotgrad.producer.watch.rules.not_optimized import NotOptimized
from dotgrad.producer.watch.rules.not_stepped import NotStepped
from dotgrad.producer.watch.rules.one_step import OneStep
from dotgrad.producer.watch.rules.optimizer_reset import OptimizerReset
from dotgrad.producer.watch.rules.out_of_sync import OutOfSync
from dotgrad.producer.watch.rules.rule import Rule
from dotgrad.producer.watch.rules.scaled_gradient import ScaledGradient
from dotgrad.producer.watch.rules.skipped import Skipped
from dotgrad.producer.watch.rules.stale_gradient import StaleGradient
from dotgrad.producer.watch.rules.stale_weights import StaleWeights
from dotgrad.producer.watch.rules.stopped import Stopped

RULES: tuple[type[Rule], ...] = (
    BackwardFailed,
    NonFinite,
    OneStep,
    CutOff,
    Dead,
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
