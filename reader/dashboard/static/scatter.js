// Where everything goes in the picture of which settings matter. Pure.
//
// Parallel coordinates are on top, and under them a panel for each setting. A shape is
// [tag, attributes, text], as in SVG, with a colour's name where it has a `fill` or a `stroke`.

const [CHAR_PX, LINE_PX, GAP_PX, DOT_PX] = [6.7, 15, 16, 3.5];
const [PARALLEL_PX, AXIS_PX, PANEL_PX, LEAST_PANEL_PX] = [300, 130, 196, 330];
const LACKING_PX = 28; // The strip for runs that have no finite value.
const RAMP = [
  [74, 92, 224],
  [22, 163, 174],
  [104, 184, 74],
  [240, 168, 24],
]; // From low to high.

/** The shapes, and for each run its `path` and its `dots`, by which a pointer finds it. */
export function arrange({ metric, settings }, title, failed, width) {
  const ranked = [...metric.places.keys()].filter((run) => metric.places[run] !== null);
  ranked.sort((a, b) => metric.places[a] - metric.places[b]);
  const runs = metric.places.map((_, run) => ({ tint: "nonfinite", path: [], dots: [], run }));
  ranked.forEach((run, rank) => (runs[run].tint = tintAt(rank / (ranked.length - 1 || 1))));
  const order = [
    ...runs.filter(({ run }) => metric.places[run] === null),
    ...ranked.map((r) => runs[r]),
  ];
  const scene = { metric, title, failed, order, hasLacking: ranked.length < runs.length };
  const columns = Math.min(settings.length, Math.max(1, Math.floor(width / LEAST_PANEL_PX)));
  const rows = Math.ceil(settings.length / columns);
  const each = (width - GAP_PX) / Math.ceil(settings.length / rows);
  const perRow = Math.round((width - GAP_PX) / each);
  const panels = settings.flatMap((axis, at) => {
    const [left, top] = [
      GAP_PX + each * (at % perRow),
      PARALLEL_PX + PANEL_PX * Math.floor(at / perRow),
    ];
    return panel(axis, scene, left, top + GAP_PX, each - 2 * GAP_PX);
  });
  const shapes = [...parallel(settings, scene, width), ...panels];
  return {
    shapes,
    runs,
    order: order.map(({ run }) => run),
    height: PARALLEL_PX + rows * PANEL_PX + 8,
  };
}

/** The run whose dot or line is nearest, if any is within `reach`. */
export function nearest(runs, x, y, reach) {
  let found = null;
  for (const { run, dots, path } of runs) {
    const distances = [
      ...dots.map((dot) => Math.hypot(dot[0] - x, dot[1] - y)),
      ...path.slice(1).map((end, at) => toSegment(x, y, path[at], end)),
    ];
    const distance = Math.min(...distances);
    if (distance <= reach) [found, reach] = [run, distance];
  }
  return found;
}

/** Texts of at most `most` characters, which lose what they all share before anything else. */
export function shortened(texts, most) {
  const long = texts.filter((text) => text.length > most);
  let shared = 0;
  while (
    long.length > 1 &&
    long.every((text) => shared < text.length - 1 && text[shared] === long[0][shared])
  )
    shared++;
  const cut = Math.min(shared, Math.max(...long.map((text) => text.length)) - most + 1);
  return texts.map((text) => {
    const rest = text.length > most && cut > 0 ? `…${text.slice(cut)}` : text;
    const head = Math.ceil((most - 1) / 2);
    return rest.length > most ? `${rest.slice(0, head)}…${rest.slice(head + 1 - most)}` : rest;
  });
}

function parallel(settings, { metric, title, failed, order, hasLacking }, width) {
  // The setting that explains most stands next to the metric.
  const shown = settings.slice(0, Math.max(2, Math.floor(width / AXIS_PX) - 1)).toReversed();
  const step = (width - 2 * GAP_PX) / (shown.length + 1);
  const [top, bottom] = [44, PARALLEL_PX - GAP_PX - (hasLacking ? LACKING_PX : 0)];
  const xOf = (at) => GAP_PX + step * (at + 0.5);
  const yOf = (place) => (place === null ? bottom + LACKING_PX : bottom - place * (bottom - top));
  const lines = order.map(({ run, tint, path }, rank) => {
    shown.forEach((axis, at) => {
      const fan = axis.is_range
        ? 0
        : (rank / order.length - 0.5) * Math.min(0.09, 0.5 / axis.ticks.length);
      path.push([xOf(at), yOf(axis.places[run] + fan)]);
    });
    path.push([xOf(shown.length), yOf(metric.places[run])]);
    const opacity = Math.max(0.2, Math.min(0.8, 4 / Math.sqrt(order.length)));
    const dashes = failed[run] || metric.places[run] === null ? "4 3" : "none";
    const look = {
      fill: "none",
      stroke: tint,
      opacity,
      "stroke-width": 1.4,
      "stroke-dasharray": dashes,
    };
    return ["polyline", { points: path.join(" "), ...look }];
  });
  const ownTicks = [...metric.ticks, ...(hasLacking ? [[null, "no value"]] : [])];
  const axes = [...shown, { title, ticks: ownTicks }].flatMap((axis, at, all) => {
    const x = xOf(at);
    const side = at === all.length - 1 ? 1 : -1;
    const room = at && side < 0 ? step - GAP_PX : step / 2 + 6;
    return [
      ["line", { x1: x, x2: x, y1: top, y2: bottom, stroke: "faint" }],
      heading(x, top - GAP_PX, shortened([axis.title], chars(step - GAP_PX))[0], "middle"),
      ...labels(axis.ticks, bottom - top, room).map(([place, text]) =>
        label(x + 7 * side, yOf(place) + 4, text, side < 0 ? "end" : "start"),
      ),
    ];
  });
  return [...lines, ...axes];
}

function panel(axis, { metric, failed, order, hasLacking }, left, top, width) {
  const [upper, lower] = [top + 40, top + PANEL_PX - 44];
  const ticks = labels(axis.ticks, lower - upper, width * 0.42);
  const start = left + CHAR_PX * Math.max(3, ...ticks.map(([, text]) => text.length)) + GAP_PX;
  const end = left + width - (hasLacking ? LACKING_PX : DOT_PX);
  const xOf = (place) =>
    place === null ? end + LACKING_PX - DOT_PX : start + place * (end - start);
  const yOf = (place) => lower - place * (lower - upper);
  const band = axis.is_range ? 0 : Math.min(18, (0.5 * (lower - upper)) / axis.ticks.length);
  const marks = order.map(({ run, tint, dots }) => {
    const spread = ((run * 0.618034) % 1) - 0.5; // Even, and the same at every drawing.
    const [cx, cy] = [xOf(metric.places[run]), yOf(axis.places[run]) + band * spread];
    dots.push([cx, cy]);
    if (metric.places[run] === null) {
      const d = `M${cx - 3},${cy - 3}l6,6m0,-6l-6,6`;
      return ["path", { d, stroke: "nonfinite", "stroke-width": 1.8 }];
    }
    const r = order.length > 200 ? 2 : DOT_PX;
    const look = failed[run]
      ? { fill: "none", stroke: "nonfinite", "stroke-width": 1.5 }
      : { fill: tint };
    return ["circle", { cx, cy, r, opacity: 0.85, ...look }];
  });
  const medians = axis.medians.map(([own, place]) => {
    const [x, y, half] = [xOf(place), yOf(own), Math.max(4, band * 0.7)];
    return [
      "line",
      { x1: x, x2: x, y1: y - half, y2: y + half, stroke: "text", "stroke-width": 2 },
    ];
  });
  const widest = Math.max(...metric.ticks.map(([, text]) => text.length));
  const every = Math.ceil((metric.ticks.length * (CHAR_PX * widest + 8)) / (end - start));
  const rule = (x1, y1, x2, y2, stroke) => ["line", { x1, y1, x2, y2, stroke }];
  return [
    rule(left, top - 6, left + width, top - 6, "border"),
    heading(left, top + GAP_PX, shortened([axis.title], chars(width - 110))[0], "start"),
    label(left + width, top + GAP_PX, share(axis.explains), "end"),
    [
      "line",
      {
        x1: left,
        x2: left + width * (axis.explains ?? 0),
        y1: top - 6,
        y2: top - 6,
        stroke: "run-0",
        "stroke-width": 3,
      },
    ],
    ...ticks.flatMap(([place, text]) => [
      rule(start - 6, yOf(place), left + width, yOf(place), "grid"),
      label(start - 12, yOf(place) + 4, text, "end"),
    ]),
    ...metric.ticks.flatMap(([place, text], at) =>
      at % every ? [] : [label(xOf(place), lower + 20, text, "middle")],
    ),
    ...(hasLacking ? [rule(end + 11, upper, end + 11, lower, "faint")] : []),
    ...marks,
    ...medians,
  ];
}

export const share = (explains) =>
  explains === null ? "too few runs" : `explains ${Math.round(100 * explains)}%`;

/** As many of an axis's ticks as there is room for. */
function labels(ticks, lengthPx, roomPx) {
  const every = Math.ceil((ticks.length * LINE_PX) / lengthPx / 1.2);
  const kept = ticks.filter(([place], at) => place === null || at % every === 0);
  const texts = shortened(
    kept.map(([, text]) => text),
    chars(roomPx),
  );
  return kept.map(([place], at) => [place, texts[at]]);
}

const chars = (px) => Math.max(5, Math.floor(px / CHAR_PX));

function label(x, y, text, anchor) {
  const halo = {
    stroke: "surface",
    "stroke-width": 3,
    "paint-order": "stroke",
    "stroke-linejoin": "round",
  };
  return ["text", { x, y, fill: "muted", "font-size": 11, "text-anchor": anchor, ...halo }, text];
}

const heading = (x, y, text, anchor) => [
  "text",
  { x, y, fill: "text", "font-size": 13, "font-weight": 600, "text-anchor": anchor },
  text,
];

function tintAt(place) {
  const at = Math.min(Math.floor(place * (RAMP.length - 1)), RAMP.length - 2);
  const part = place * (RAMP.length - 1) - at;
  return `rgb(${RAMP[at].map((from, channel) => Math.round(from + part * (RAMP[at + 1][channel] - from)))})`;
}

function toSegment(x, y, [x1, y1], [x2, y2]) {
  const [dx, dy] = [x2 - x1, y2 - y1];
  const along = Math.min(1, Math.max(0, ((x - x1) * dx + (y - y1) * dy) / (dx * dx + dy * dy)));
  return Math.hypot(x1 + along * dx - x, y1 + along * dy - y);
}
