"""Everything that passes between the server and a client.

A reply holds sums over many samples: never a row, a label or one sample's score.
"""

from fedunlearn.messages.base import (
    FixedInputs,
    Masking,
    PrivacyBudget,
    PublicForm,
    Query,
    QueryContext,
    RecordInfo,
    Reply,
)
from fedunlearn.messages.evaluation import Evaluate, EvaluationReply
from fedunlearn.messages.masked import Layout, Masked, Seeds, Unmask
from fedunlearn.messages.metadata import (
    BudgetQuery,
    BudgetStatus,
    ClientMetadata,
    ColumnSums,
    ColumnTotals,
    DatasetStatistics,
    FrozenWeightsQuery,
    FrozenWeightsReply,
    MetadataQuery,
    NameQuery,
    NameReply,
    StatisticsQuery,
)
from fedunlearn.messages.method_steps import (
    ClientStep,
    ForgetStep,
    FunctionStep,
    MethodStep,
    RetainedStep,
)
from fedunlearn.messages.newton import Certificate, Certify, NewtonStep, NewtonSums
from fedunlearn.messages.steps import (
    GRADIENT,
    Curvature,
    Diagonals,
    KroneckerFactors,
    SalsaStep,
    Train,
    Update,
)

__all__ = [
    "GRADIENT",
    "BudgetQuery",
    "BudgetStatus",
    "Certificate",
    "Certify",
    "ClientMetadata",
    "ClientStep",
    "ColumnSums",
    "ColumnTotals",
    "Curvature",
    "DatasetStatistics",
    "Diagonals",
    "Evaluate",
    "EvaluationReply",
    "FixedInputs",
    "ForgetStep",
    "FrozenWeightsQuery",
    "FrozenWeightsReply",
    "FunctionStep",
    "KroneckerFactors",
    "Layout",
    "Masked",
    "Masking",
    "MetadataQuery",
    "MethodStep",
    "NameQuery",
    "NameReply",
    "NewtonStep",
    "NewtonSums",
    "PrivacyBudget",
    "PublicForm",
    "Query",
    "QueryContext",
    "RecordInfo",
    "Reply",
    "RetainedStep",
    "SalsaStep",
    "Seeds",
    "StatisticsQuery",
    "Train",
    "Unmask",
    "Update",
]
