// How the console writes numbers and times. A missing value is a dash.

const COMPACT = new Intl.NumberFormat("en", { notation: "compact", maximumSignificantDigits: 3 });
const CLOCK = new Intl.DateTimeFormat(undefined, { timeStyle: "medium", hourCycle: "h23" });
const DAY_AND_CLOCK = new Intl.DateTimeFormat(undefined, { month: "short", day: "numeric", hour: "2-digit", minute: "2-digit", hourCycle: "h23" });

function amount(value) {
  if (value == null) return "–";
  if (value >= 100_000) return COMPACT.format(value);
  return value.toLocaleString("en", { maximumFractionDigits: value < 10 ? 1 : 0 });
}

function duration(seconds) {
  if (seconds == null) return "–";
  return seconds < 0.995 ? `${Number((seconds * 1000).toPrecision(2))} ms` : `${amount(seconds)} s`;
}

function moment(seconds) {
  const date = new Date(seconds * 1000);
  return (date.toDateString() === new Date().toDateString() ? CLOCK : DAY_AND_CLOCK).format(date);
}

function sumOf(rows, field) {
  return rows.reduce((sum, row) => sum + row[field], 0);
}
