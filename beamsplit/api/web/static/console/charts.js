// A model's four small charts. They share a cursor, which the pointer or the arrow keys move.

const [WIDTH, HEIGHT] = [300, 100];
const CHARTS = [
  {
    title: "Replicas",
    series: "replicas_series",
    write: amount,
    stepped: true,
    now: (model) => [amount(model.replicas)],
  },
  {
    title: "Queue",
    series: "waiting_series",
    write: amount,
    stepped: true,
    now: ({ figures }) => [amount(figures?.waiting), figures && `· ${amount(figures.running)} running`],
  },
  {
    title: "First token",
    series: "first_token_series",
    write: duration,
    hint: "median",
    now: ({ figures }) => [duration(figures?.first_token_p50_s), figures?.first_token_p95_s && `p95 ${duration(figures.first_token_p95_s)}`],
  },
  {
    title: "Tokens/s",
    series: "tokens_per_s_series",
    write: amount,
    now: ({ figures }) => [amount(figures?.tokens_per_s)],
  },
];
const cursors = new Map(); // For each model whose past is being read, the index of the bucket.

// Each run of known values is drawn by itself, so that a gap is not mistaken for a zero.
function runsOf(values, top, stepped) {
  const step = WIDTH / values.length;
  const runs = [];
  values.forEach((value, index) => {
    if (value === null) return;
    if ((values[index - 1] ?? null) === null) runs.push([]);
    const y = (HEIGHT * (1 - value / top)).toFixed(1);
    const offsets = stepped ? [0, 1] : [0.5];
    runs.at(-1).push(...offsets.map((offset) => [(index + offset) * step, y]));
  });
  return runs;
}

function plot(values, stepped, cursor) {
  const runs = runsOf(values, 1.1 * Math.max(...values) || 1, stepped);
  const through = (points) => points.map((point) => point.join(" ")).join("L");
  const area = (run) => `M${run[0][0]} ${HEIGHT}L${through(run)}V${HEIGHT}Z`;
  const dots = runs.filter((run) => run.length === 1);
  return h("svg", { viewBox: `0 0 ${WIDTH} ${HEIGHT}`, preserveAspectRatio: "none", "aria-hidden": "true" },
    h("path", { class: "axis", d: `M0 ${HEIGHT}H${WIDTH}` }),
    h("path", { class: "area", d: runs.map(area).join("") }),
    h("path", { class: "line", d: runs.map((run) => `M${through(run)}`).join("") }),
    h("path", { class: "dots", d: dots.map((run) => `M${through(run)}h0`).join("") }),
    cursor !== undefined && h("path", { class: "cursor", d: `M${((cursor + 0.5) * WIDTH) / values.length} 0V${HEIGHT}` }));
}

function chartsOf(model, { time, step_s }) {
  const cursor = model.figures ? cursors.get(model.name) : undefined;
  const last = (model.figures?.waiting_series.length ?? 1) - 1;
  const when = cursor === undefined ? "" : moment((Math.floor(time / step_s) - last + cursor) * step_s);
  const readings = [];
  const charts = CHARTS.map(({ title, series, write, stepped, hint, now }) => {
    const values = model.figures?.[series] ?? [];
    const [value, note] = when ? [write(values[cursor]), when] : now(model);
    const peak = Math.max(0, ...values);
    readings.push(`${title} ${value}`);
    return h("div", { class: "chart" },
      h("div", { class: "label" }, h("span", {}, title), peak > 0 && h("span", {}, hint ?? `max ${write(peak)}`)),
      h("div", { class: "reading" }, h("b", {}, value), note && h("span", {}, note)),
      plot(values, stepped, cursor));
  });

  function moveTo(index) {
    if (index === undefined) cursors.delete(model.name);
    else cursors.set(model.name, Math.max(0, Math.min(last, index)));
    if (cursors.get(model.name) !== cursor) draw();
  }
  function point({ target, clientX }) {
    const box = target.closest(".chart")?.getBoundingClientRect();
    if (box) moveTo(Math.floor(((clientX - box.left) / box.width) * (last + 1)));
  }
  return h("div", {
    class: "charts",
    role: "slider",
    tabindex: 0,
    "aria-label": `Time in the charts of ${model.name}`,
    "aria-valuemin": 0,
    "aria-valuemax": last,
    "aria-valuenow": cursor ?? last,
    "aria-valuetext": `${when || "Now"}: ${readings.join(", ")}`,
    onpointerdown: point,
    onpointermove: point,
    // A finger's reading stays after it lifts, until something else is touched.
    onpointerleave: ({ pointerType }) => void (pointerType === "mouse" && moveTo()),
    onpointercancel: () => moveTo(),
    onblur: () => moveTo(),
    onkeydown(event) {
      const at = cursor ?? last + 1;
      const moves = { ArrowLeft: at - 1, ArrowRight: at + 1, Home: 0, End: last, Escape: undefined };
      if (!(event.key in moves) || event.altKey || event.metaKey) return;
      event.preventDefault();
      moveTo(moves[event.key]);
    },
  }, charts);
}
