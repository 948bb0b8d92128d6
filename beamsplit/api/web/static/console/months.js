// The usage of one calendar month, in UTC, from the store's lasting record.

// The store keeps 400 days.
const MONTHS_KEPT = 14;
const BILL_MS = 30_000;
const BILL_COLUMNS = {
  requests: "Requests",
  prompt_tokens: "Tokens in",
  cached_tokens: "Of those, cached",
  completion_tokens: "Tokens out",
  gpu_hours: "GPU-hours",
};

let bill = null; // The chosen month's report, or the text of an error.
let billedAt = -Infinity;

function listMonths() {
  const now = new Date();
  const name = new Intl.DateTimeFormat("en", { month: "long", year: "numeric", timeZone: "UTC" });
  return Array.from({ length: MONTHS_KEPT }, (_, age) => {
    const day = (number) => new Date(Date.UTC(now.getUTCFullYear(), now.getUTCMonth() - age + (number ? 0 : 1), number));
    const [start, end] = [day(1), day(0)].map((date) => date.toISOString().slice(0, 10));
    return new Option(name.format(day(1)), `start=${start}&end=${end}`);
  });
}

async function fetchBill() {
  const asked = [ui.month.value, apiKey].join();
  billedAt = Date.now();
  const report = await api(`usage?by=team,model&${ui.month.value}`).then((answer) => answer.json(), ({ message }) => message);
  if (asked !== [ui.month.value, apiKey].join()) return;
  bill = report;
  draw();
}

async function downloadBill() {
  try {
    const href = URL.createObjectURL(await (await api(`usage?format=csv&${ui.month.value}`)).blob());
    element("a", { href, download: `usage-${/\d+-\d+/.exec(ui.month.value)}.csv` }).click();
    setTimeout(() => URL.revokeObjectURL(href), BILL_MS);
  } catch (error) {
    warn(error.message);
  }
}

function billOf() {
  if (!bill?.data?.length) return nothing(bill?.data ? "Nothing was used in this month." : bill ?? "Loading…");
  const row = (name, rows) => h("tr", {}, h("th", { scope: "row" }, name), Object.keys(BILL_COLUMNS).map((field) => {
    const sum = field === "gpu_hours" ? sumOf(rows, "gpu_seconds") / 3600 : sumOf(rows, field);
    return h("td", { class: !sum && "zero" }, amount(sum));
  }));
  return [h("table", {},
    h("thead", {}, h("tr", {}, ["Team and model", ...Object.values(BILL_COLUMNS)].map((title) => h("th", { scope: "col" }, title)))),
    byTeam(bill.data).map(([team, rows]) => h("tbody", { key: `team ${team}` },
      row(team || h("i", {}, "Operators, and idle GPUs"), rows),
      rows.map((each) => row(each.model || h("i", {}, "no model"), [each])))))];
}
