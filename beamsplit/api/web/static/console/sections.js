// The console's sections. Each turns the server's overview into views.

const USAGE_COLUMNS = {
  requests: "Requests",
  prompt_tokens: "Tokens in",
  completion_tokens: "Tokens out",
  refused: "Refused (429)",
  failed: "Other errors",
};
const ERRORS_AT_FIRST = 10;
let showsAllErrors = false;

function nothing(text) {
  return [h("p", { class: "nothing" }, text)];
}

function healthOf({ concerns }) {
  if (!concerns.length) return [h("p", { class: "card" }, "Nothing is wrong.")];
  return concerns.map(({ model, health, summary, cause }) => h("p", { key: `${model} ${health}`, class: `card ${health}` },
    h("strong", {}, `${model} ${summary}.`), " ", cause));
}

const tokensOf = (rows) => sumOf(rows, "prompt_tokens") + sumOf(rows, "completion_tokens");

// Each team with its rows, the largest first.
function byTeam(usage) {
  const sorted = usage.toSorted((one, other) => tokensOf([other]) - tokensOf([one]));
  return [...Map.groupBy(sorted, ({ team }) => team)].sort(([, one], [, other]) => tokensOf(other) - tokensOf(one));
}

function totalsOf({ time, models, usage, concerns }) {
  const figures = models.flatMap((model) => model.figures ?? []);
  const count = (state) => models.filter((model) => moodOf(model, concerns) === state).length;
  const total = (rows, field) => amount(time ? sumOf(rows, field) : null);
  const others = ["failed", "failing", "overloaded", "starting", "asleep"].filter(count).map((state) => `${count(state)} ${state}`);
  const tile = (title, value, note, isBad) => h("div", { class: "card" },
    h("dt", {}, title), h("dd", {}, h("b", {}, value), h("span", { class: isBad && "bad" }, note)));
  return [
    tile("Models ready", `${count("ready")} of ${models.length}`, others.join(", "), concerns.length > 0),
    tile("Running now", total(figures, "running"), `${total(figures, "waiting")} in the queue`),
    tile("Tokens/s now", total(figures, "tokens_per_s"), `${total(usage, "completion_tokens")} in the period`),
    tile("Requests", total(usage, "requests"), `${total(usage, "refused")} refused, ${total(usage, "failed")} failed`),
  ];
}

// A model that is up is shown as ready only if its requests fare well.
function moodOf({ name, state }, concerns) {
  return (state === "ready" && concerns.find(({ model }) => model === name)?.health) || state;
}

function cacheOf({ figures }) {
  const { held, prompt_tokens, cached_tokens } = figures ?? {};
  const facts = [
    prompt_tokens && `${Math.round((100 * cached_tokens) / prompt_tokens)}% of prompt tokens were cached`,
    held && `${counted(held, "request")} held for the cache`,
  ];
  return facts.filter(Boolean).map((fact) => h("p", { class: "source" }, fact));
}

function modelsOf(overview) {
  if (!overview.models.length) return nothing("This key may use no model.");
  return overview.models.map((model) => h("article", { key: model.name, class: `card model ${moodOf(model, overview.concerns)}` },
    h("div", { class: "identity" },
      h("div", {}, h("h3", {}, model.name), h("span", { class: "state" }, moodOf(model, overview.concerns))),
      h("p", { class: "source" }, model.source),
      model.aliases.length && h("p", { class: "source" }, `Also ${model.aliases.join(", ")}`),
      cacheOf(model)),
    chartsOf(model, overview),
    causesOf(model) && h("p", { class: "cause" }, causesOf(model))));
}

function limitsOf({ max_concurrent, tokens_per_minute, priority = 1 } = {}) {
  const limits = [
    max_concurrent && `${amount(max_concurrent)} at once`,
    tokens_per_minute && `${amount(tokens_per_minute)} tokens/min`,
    priority !== 1 && `priority ${priority}`,
  ].filter(Boolean);
  return limits.length && h("small", {}, limits.join(" · "));
}

function usageOf({ time, usage, limits }) {
  if (!usage.length) return nothing(time ? "No requests in this period." : "Not available.");
  const row = (name, rows, firstToken) => h("tr", {},
    h("th", { scope: "row" }, name),
    h("td", { class: "share" }, h("meter", { value: tokensOf(rows), max: tokensOf(usage) || 1, "aria-label": "Share of tokens" })),
    Object.keys(USAGE_COLUMNS).map((field) => h("td", { class: !sumOf(rows, field) && "zero" }, amount(sumOf(rows, field)))),
    h("td", {}, firstToken));
  const titles = [...Object.values(USAGE_COLUMNS), "First token"];
  return [h("table", {},
    h("thead", {}, h("tr", {},
      h("th", { scope: "col" }, "Team and model"),
      h("th", { scope: "col", class: "share" }, "Share of tokens"),
      titles.map((title) => h("th", { scope: "col" }, title)))),
    byTeam(usage).map(([team, rows]) => h("tbody", { key: `team ${team}` },
      row(team ? [team, limitsOf(limits[team])] : h("i", {}, "Operators"), rows),
      rows.map((each) => row(each.model || h("i", {}, "no model"), [each], duration(each.first_token_p50_s))))))];
}

function batchesOf({ batches }) {
  const row = ({ id, team, model, status, created_at, total, succeeded, failed }) => h("tr", { key: id },
    h("th", { scope: "row" }, id, h("small", {}, [team, model, moment(created_at)].filter(Boolean).join(" · "))),
    h("td", { class: "share" }, h("meter", { value: succeeded + failed, max: total || 1, "aria-label": "Progress" })),
    h("td", {}, status.replace("_", " ")),
    [total, succeeded, failed].map((count) => h("td", { class: !count && "zero" }, amount(count))));
  const titles = ["Batch", "Progress", "Status", "Lines", "Succeeded", "Failed"];
  return [h("table", {},
    h("thead", {}, h("tr", {}, titles.map((title) => h("th", { scope: "col", class: title === "Progress" && "share" }, title)))),
    batches.map((batch) => h("tbody", { key: batch.id }, row(batch))))];
}

function errorOf({ time, request_id, team, model, route, status, code, message, origin }) {
  const onclick = ({ currentTarget: button }) => copyWith(button, request_id, button.previousSibling);
  return h("li", { key: `${time} ${request_id}` },
    h("span", { class: `status ${status >= 500 ? "fault" : ""}` }, String(status)),
    h("div", { class: "request" },
      h("code", {}, request_id || "no id"),
      request_id && h("button", { type: "button", class: "copy", "aria-label": "Copy the request id", onclick }, "Copy")),
    h("time", {}, moment(time)),
    message === null
      ? h("p", { class: "message withheld" }, "The message may quote the request, so only its sender sees it.")
      : h("p", { class: "message" }, message, origin && ` ${origin}`),
    h("p", { class: "facts" }, [team, model, route, code].filter(Boolean).map((fact) => h("span", {}, fact))));
}

function errorsOf({ time, errors }) {
  const wanted = ui.search.value.trim().toLowerCase();
  const matches = ({ time, ...fields }) => Object.values(fields).join(" ").toLowerCase().includes(wanted);
  const found = errors.filter(matches);
  if (!found.length) return nothing(errors.length ? "No recent error matches." : time ? "No errors." : "Not available.");
  function onclick() {
    showsAllErrors = !showsAllErrors;
    draw();
  }
  const more = h("button", { type: "button", class: "more", onclick }, showsAllErrors ? "Show fewer" : `Show all ${found.length}`);
  const shown = showsAllErrors ? found : found.slice(0, ERRORS_AT_FIRST);
  return [h("ol", {}, shown.map(errorOf)), ...(found.length > ERRORS_AT_FIRST ? [more] : [])];
}
