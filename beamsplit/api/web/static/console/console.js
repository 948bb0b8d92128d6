// Asks for the overview every two seconds while the tab is in view, and draws it.

const REFRESH_MS = 2000;
const PATIENCE_MS = 15_000;

let overview = null;
let received = 0; // When it came, in seconds.
let isPaused = false;
let isStale = false;
let asking = null; // The AbortController of the latest request.
let timer = null;

function draw() {
  ui.overview.hidden = ui.controls.hidden = !overview;
  ui.forget.hidden = !apiKey;
  ui.batchesSection.hidden = !overview?.batches.length;
  // With no overview the sections are emptied, so that nothing stays behind for the next key.
  const sections = { health: healthOf, totals: totalsOf, bill: billOf, models: modelsOf, usage: usageOf, batches: batchesOf, errors: errorsOf };
  for (const [id, viewsOf] of Object.entries(sections)) patch(ui[id], overview ? viewsOf(overview) : []);
  patch(ui.scope, overview ? [overview.team ? `Team ${overview.team}` : "Whole cluster"] : []);
  const isLive = !isPaused && !isStale;
  ui.freshness.textContent = isLive ? "Live" : `As of ${moment(received)}`;
  ui.freshness.className = isLive ? "live" : "";
  ui.pause.textContent = isPaused ? "Resume" : "Pause";
}

// A screen reader speaks an alert whenever it is set, so it is set only when it changes.
function warn(text) {
  if (ui.problem.textContent !== text) ui.problem.textContent = text;
}

function problemsOf({ time, teams_problem, keys_problem }) {
  const noFigures = "Traffic figures are not available, since the cluster's shared store does not answer.";
  const refused = (file, problem) => problem && `The ${file}'s last edit is not in use: ${problem}`;
  return [!time && noFigures, refused("teams file", teams_problem), refused("key file", keys_problem)].filter(Boolean).join("\n");
}

function stop() {
  clearTimeout(timer);
  asking?.abort();
}

async function refresh() {
  stop();
  const { signal } = (asking = new AbortController());
  try {
    const patient = AbortSignal.any([signal, AbortSignal.timeout(PATIENCE_MS)]);
    overview = await (await api(`console/data?span=${ui.span.value}`, undefined, patient)).json();
    [received, isStale] = [Date.now() / 1000, false];
    warn(problemsOf(overview));
    if (Date.now() > billedAt + BILL_MS) fetchBill();
  } catch (error) {
    if (signal.aborted) return;
    if (error instanceof KeyRefused) return askForKey(apiKey ? error.message : "");
    isStale = true;
    warn(`${error.message} Trying again.`);
  }
  draw();
  if (overview && !ui.gate.hidden) {
    ui.gate.hidden = true;
    ui.span.focus();
  }
  if (!isPaused && !document.hidden) timer = setTimeout(refresh, REFRESH_MS);
}

function askForKey(reason) {
  stop();
  setKey("");
  [overview, bill, billedAt, isPaused, ui.gate.hidden] = [null, null, -Infinity, false, false];
  warn(reason);
  draw();
  ui.key.focus();
}

ui.gate.onsubmit = (event) => {
  event.preventDefault();
  setKey(ui.key.value);
  ui.key.value = "";
  refresh();
};
ui.forget.onclick = () => {
  askForKey("");
  refresh(); // The server may need none.
};
ui.pause.onclick = () => {
  isPaused = !isPaused;
  if (isPaused) stop();
  else refresh();
  draw();
};
ui.span.onchange = refresh;
ui.month.replaceChildren(...listMonths());
ui.month.onchange = fetchBill;
ui.csv.onclick = downloadBill;
ui.search.oninput = draw;
document.onvisibilitychange = () => {
  if (!document.hidden && !isPaused && ui.gate.hidden) refresh();
};

refresh();
