"""`GET /usage`: what each team used of each model, for any period, as JSON or CSV."""

import calendar
import csv
import io
import re
import time
from collections.abc import Iterator, Mapping, Sequence
from datetime import date
from typing import Annotated, Any, Literal

import msgspec
import orjson
from fastapi import APIRouter, Query, Response
from pydantic import BaseModel, BeforeValidator, Field

from beamsplit.api.http.context import Context
from beamsplit.errors import InvalidRequest, quote
from beamsplit.runtime.offload import offload
from beamsplit.store.usage import Amounts, find_day

COLUMNS = ("day", "team", "model", "tier")
ROW_S = 1e-5
MONTH = "|".join([*calendar.month_name[1:], "sept", *calendar.month_abbr[1:]])
# What a spreadsheet would run as a formula, or turn into a number, a date or a truth value.
NOT_TEXT = re.compile(rf"\W.*|true|false|(?=.*\d)([\d\s.,:/%+-]|{MONTH}|e|[ap]m)++", re.I | re.S)

router = APIRouter()


def _require_iso_day(text: str) -> str:
    """Pydantic would also take a number, as seconds since 1970."""
    if not re.fullmatch(r"\d{4}-\d\d-\d\d", text):
        raise ValueError("write a day as YYYY-MM-DD")
    return text


Day = Annotated[date, BeforeValidator(_require_iso_day)]


class UsageQuery(BaseModel, extra="forbid"):
    start: Day | None = Field(None, description="The first day. By default, that of `end`'s month.")
    end: Day | None = Field(None, description="The last day, which is included. By default, today.")
    by: str = Field(",".join(COLUMNS), description="The columns to keep. The others are summed.")
    format: Literal["json", "csv"] = "json"


class UsageTotal(BaseModel):
    requests: int
    failed_requests: int = Field(description="Of the requests, those refused or failed.")
    prompt_tokens: int
    cached_tokens: int = Field(description="Of the prompt tokens, those that a cache held.")
    completion_tokens: int
    gpu_seconds: float


class UsageRow(UsageTotal):
    day: date | None = None
    team: str | None = Field(None, description="Empty for operators' keys, and for idle time.")
    model: str | None = None
    tier: str | None = Field(None, description="`default`, `flex` or `idle`.")


class UsageReport(BaseModel):
    start: date
    end: date
    data: list[UsageRow]
    total: UsageTotal


@router.get("/usage", response_model=UsageReport, responses={200: {"content": {"text/csv": {}}}})
async def report_usage(context: Context, query: Annotated[UsageQuery, Query()]) -> Response:
    """Give requests, tokens and GPU-seconds by UTC day, team, model and tier.

    An operator sees every team's, and a team only its own."""
    end = query.end or find_day(time.time())
    start = query.start or end.replace(day=1)
    if start > end:
        raise InvalidRequest(f"start is {start}, which is after the end, {end}.", "start")
    asked = {word.strip() for word in query.by.split(",")} - {""}
    if not asked <= set(COLUMNS):
        raise InvalidRequest(f"by is {quote(query.by)}; list some of {', '.join(COLUMNS)}.", "by")
    columns, gateway = [column for column in COLUMNS if column in asked], context.gateway
    await gateway.meter.write()
    totals = await gateway.store.usage.read(start, end, context.caller.team or None, columns)
    headers, cost_s = {"Cache-Control": "no-store"}, ROW_S * len(totals)
    if query.format == "json":
        body = await offload(cost_s, _write_json, totals, columns, start, end)
        return Response(body, headers=headers, media_type="application/json")
    headers["Content-Disposition"] = f'attachment; filename="usage-{start}-to-{end}.csv"'
    return Response(await offload(cost_s, _write_csv, totals, columns), 200, headers, "text/csv")


def _write_json(
    totals: Mapping[tuple[str, ...], Amounts], columns: Sequence[str], start: date, end: date
) -> bytes:
    total = Amounts()
    for amounts in totals.values():
        total.add(amounts)
    data = list(_list_rows(totals, columns))
    return orjson.dumps({"start": start, "end": end, "data": data, "total": _describe(total)})


def _write_csv(totals: Mapping[tuple[str, ...], Amounts], columns: Sequence[str]) -> bytes:
    writer = csv.DictWriter(text := io.StringIO(), [*columns, *Amounts.__struct_fields__])
    writer.writeheader()
    for row in _list_rows(totals, columns):
        misread = [key for key in ("team", "model") if NOT_TEXT.fullmatch(row.get(key, ""))]
        writer.writerow(row | {key: f"'{row[key]}" for key in misread})
    # Excel takes a file for UTF-8 only if it starts with a byte-order mark.
    return text.getvalue().encode("ascii" if text.getvalue().isascii() else "utf-8-sig")


def _list_rows(
    totals: Mapping[tuple[str, ...], Amounts], columns: Sequence[str]
) -> Iterator[dict[str, Any]]:
    for names in sorted(totals):
        yield dict(zip(columns, names, strict=True)) | _describe(totals[names])


def _describe(amounts: Amounts) -> dict[str, Any]:
    return msgspec.structs.asdict(amounts) | {"gpu_seconds": round(amounts.gpu_seconds, 3)}
