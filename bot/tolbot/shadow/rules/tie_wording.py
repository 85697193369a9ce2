"""Writes the verdict for a near tie: where it is, how near, and how to write a check that holds."""

import torch

from tolbot.model.reasons import Reason
from tolbot.protocol.verdict import Verdict, because
from tolbot.shadow.analysis.choices import is_ranking, source_of
from tolbot.shadow.analysis.chosen_operands import ChosenOperands
from tolbot.shadow.analysis.evidence import Evidence
from tolbot.shadow.analysis.op_names import OpNames
from tolbot.shadow.analysis.ranked_values import Group
from tolbot.shadow.tape.ops import Op
from tolbot.tensors.dtypes import name_of

_FOR_RANKINGS = (
    "Compare the ranked values, such as the logits, with a tolerance, giving both sides the same earlier tokens. Or "
    "accept any choice that the reference ranks within rounding of its own, and stop a sequence at the first such."
)
_FOR_CODES = "Compare the values before they are rounded, or count the codes between the two results and allow {steps}."


def tie(
    operands: ChosenOperands, groups: list[Group], mask: torch.Tensor, evidence: Evidence | None, op_names: OpNames
) -> Verdict:
    """Describes the first place of the first group, of whose rows `evidence` has the values in `mask`."""
    group, op = groups[0], groups[0].rows[0].op
    row, columns = int(group.row_at[0]), [int(at[0]) for at in group.columns]
    # The values as they were chosen from, where the sides share an earlier step. Else those that were compared.
    real = [rows.real[row, columns] for rows in group.rows]
    exact = real[0]
    if evidence:
        among = mask.reshape(-1).cumsum(0).view(mask.shape)[row, columns] - 1
        exact = evidence.float64_results[int(bool(evidence.opaque(0)))][among]
    where, name = operands.describe(int(group.places[0])), op_names.describe(op)
    agree = "The values agree in float64" if evidence else "Both sides start from the same values"
    if evidence and any(map(evidence.opaque, (0, 1))):
        agree = "One side comes from code that tolbot cannot see into, and is within rounding of the other in float64"
    if not is_ranking(op):
        steps = max(codes_apart(operands, each) for each in groups)
        given = " and ".join(dict.fromkeys(f"{float(values[0]):.6g}" for values in real))
        message = (
            f"the {_codes(op)} are {_apart(steps)}: {where}. {agree}, and lie within rounding of the boundary between "
            f"two codes: {name} gets {given} for {float(exact[0]):.6g}"
        )
        return _verdict(message, advice_for(op, steps), op, op_names)
    gap = float((exact[0] - exact[1]).abs().nan_to_num(0.0))
    moved = max(float(((values - exact)[0] - (values - exact)[1]).abs().nan_to_num(0.0)) for values in real)
    narrowest = min((source_of(rows.op).dtype for rows in group.rows), key=lambda dtype: dtype.itemsize)
    if columns[0] == columns[1]:  # It is another rank that tipped, as in a sorted set of the top k.
        how = "but rounding reorders near ties in this row"
    elif not gap:
        how = "where the two choices are equal, so either is right"
    elif moved:
        how = f"where the two choices are {gap:.2g} apart. Rounding moves that gap by {moved:.2g}"
    else:
        how = f"where the two choices are {gap:.2g} apart, before one side rounds them to {name_of(narrowest)}"
    return _verdict(f"{where}, chosen by {name}. {agree}, {how}", _FOR_RANKINGS, op, op_names)


def stored_tie(where: str, gap: float, error: float, op: Op, op_names: OpNames) -> Verdict:
    """Describes a stored choice that rounding could have made."""
    what = "the two choices are {} apart" if is_ranking(op) else "the value is {} from the stored code's range"
    message = f"{where}. In float64 {what.format(f'{gap:.2g}')}, and rounding moves that by about {error:.2g}"
    advice = "Accept either result here, or store the values that are chosen from, and compare those with a tolerance."
    return _verdict(message, advice, op, op_names)


def advice_for(op: Op, steps: int) -> str:
    return _FOR_RANKINGS if is_ranking(op) else _FOR_CODES.format(steps="one" if steps <= 1 else steps)


def others(ties: int, followers: int) -> str:
    """Returns sentences that count the other differences."""
    also = f" The same holds at {ties:,} more position{'s' * (ties > 1)}." if ties else ""
    follow = "difference follows" if followers == 1 else "differences follow"
    return also + (f" {followers:,} later {follow} from an earlier one, unexamined." if followers else "")


def codes_apart(operands: ChosenOperands, group: Group) -> int:
    """Returns the greatest number of steps between the sides' codes."""
    dtype = group.rows[0].op.outputs[0].dtype
    codes = [side.values[group.places] for side in operands.sides]
    if _is_float8(dtype):
        codes = [side.chosen[group.places] for side in operands.sides]
        codes = [each.abs().to(dtype).view(torch.uint8) * each.sign() for each in codes]
    return int((codes[0] - codes[1]).abs().max())


def _is_float8(dtype: torch.dtype) -> bool:
    return dtype.is_floating_point and dtype.itemsize == 1


def _codes(op: Op) -> str:
    return f"{name_of(dtype)} results" if _is_float8(dtype := op.outputs[0].dtype) else "codes"


def _apart(steps: int) -> str:
    return "one code apart" if steps <= 1 else f"up to {steps} codes apart"


def _verdict(message: str, advice: str, op: Op, op_names: OpNames) -> Verdict:
    verdict = op_names.blame(because(Reason.TIE, message), op)
    verdict.advice = f"No tolerance holds here, and the code may well be right. {advice}"
    return verdict
