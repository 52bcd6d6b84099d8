"""What is to be multiplied: sizes, formats, storage and inputs, as frozen dataclasses."""

from pipeline.problem.dtypes import SCALINGS, Dtype, Scaling
from pipeline.problem.epilogues import EPILOGUES, Activation, Epilogue
from pipeline.problem.gemm import Case, Operand, Problem
from pipeline.problem.precision import Precision
from pipeline.problem.request import Request, make_problem
from pipeline.problem.tensors import OPERAND_ROLES, OUTPUT_ROLES, WEIGHT_ROLES, Role, Tensor

__all__ = [
    "EPILOGUES",
    "OPERAND_ROLES",
    "OUTPUT_ROLES",
    "SCALINGS",
    "WEIGHT_ROLES",
    "Activation",
    "Case",
    "Dtype",
    "Epilogue",
    "Operand",
    "Precision",
    "Problem",
    "Request",
    "Role",
    "Scaling",
    "Tensor",
    "make_problem",
]
