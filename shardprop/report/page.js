"use strict";
const plan = JSON.parse(document.getElementById("data").textContent);
const byId = (id) => document.getElementById(id);

// Text only ever enters the page through textContent.
function add(parent, tag, attributes = {}, text = "") {
  const child = document.createElementNS(parent.namespaceURI, tag);
  for (const [name, value] of Object.entries(attributes)) child.setAttribute(name, value);
  child.textContent = text;
  return parent.appendChild(child);
}

function showTotals() {
  document.title = byId("heading").textContent = plan.heading;
  for (const [name, figure] of Object.entries(plan.totals)) {
    const card = add(byId("totals"), "div");
    add(card, "dt", {}, name);
    add(card, "dd", {}, figure);
  }
  for (const warning of plan.warnings) add(byId("warnings"), "p", {}, warning);
}

function showTimeline() {
  const svg = byId("timeline");
  byId("time").hidden = !plan.timeline.length;
  const end = plan.timeline.reduce((most, span) => Math.max(most, span.start + span.seconds), 1e-12);
  const scale = 1120 / end;
  add(svg, "text", { x: 0, y: 42 }, "kernels");
  add(svg, "text", { x: 0, y: 78 }, "collectives");
  for (const span of plan.timeline) {
    const kind = ["kernels", "loop"].includes(span.what) ? span.what : "collective";
    const [y, height] = { loop: [16, 82], kernels: [24, 28], collective: [60, 28] }[kind];
    const box = { class: kind, x: 76 + span.start * scale, width: Math.max(span.seconds * scale, 0.5), y, height };
    add(add(svg, "rect", box), "title", {}, `${span.what}, ${span.time}${span.source && ` at ${span.source}`}`);
    if (kind === "loop" && span.trips > 1 && box.width > 50) add(svg, "text", { x: box.x + box.width, y: 12, "text-anchor": "end" }, `${span.trips} times`);
  }
}

function showPipeline() {
  byId("stages").hidden = !plan.pipeline;
  if (!plan.pipeline) return;
  const { ticks, all, chunks } = plan.pipeline;
  const svg = byId("pipeline");
  const [width, height] = [Math.min(1120 / ticks.length, 40), 20];
  svg.setAttribute("viewBox", `0 0 1200 ${height * ticks[0].stages.length}`);
  ticks[0].stages.forEach((_, stage) => add(svg, "text", { x: 0, y: height * stage + 14 }, `stage ${stage}`));
  ticks.forEach((tick, column) => {
    const pass = tick.backward ? "backward" : "forward";
    tick.stages.forEach((cell, stage) => {
      if (!cell) return;
      const [microbatch, chunk] = cell;
      const box = { class: pass, x: 76 + column * width, y: height * stage, width, height, opacity: 1 - (0.5 * chunk) / chunks };
      add(add(svg, "rect", box), "title", {}, `micro-batch ${microbatch}, ${pass}${chunks > 1 ? `, chunk ${chunk}` : ""}`);
      if (width > 14) add(svg, "text", { class: "microbatch", x: box.x + width / 2, y: box.y + 14 }, microbatch);
    });
  });
  if (ticks.length < all) byId("ticks").textContent = `These are the first ${ticks.length} ticks of ${all}.`;
}

function showMemory() {
  const { profile, peak, limit, held, rest } = plan.memory;
  const svg = byId("memory");
  const top = Math.max(peak[0], limit ? limit[0] : 0, 1);
  const y = (bytes) => 180 - (160 * bytes) / top;
  const x = (index) => (560 * index) / profile.length;
  const steps = profile.map((bytes, i) => `${x(i)},${y(bytes)} ${x(i + 1)},${y(bytes)}`);
  add(svg, "polygon", { class: "area", points: `0,180 ${steps.join(" ")} 560,180` });
  const at = Math.min(Math.max(x(profile.indexOf(peak[0])), 130), 500);
  add(svg, "text", { x: at, y: y(peak[0]) - 4, "text-anchor": "middle" }, `peak ${peak[1]}`);
  if (limit) {
    add(svg, "line", { class: "limit", x1: 0, x2: 560, y1: y(limit[0]), y2: y(limit[0]) });
    add(svg, "text", { x: 0, y: y(limit[0]) - 5 }, `limit ${limit[1]}`);
  }
  add(svg, "text", { x: 0, y: 195 }, "first operation");
  add(svg, "text", { x: 560, y: 195, "text-anchor": "end" }, "last; a loop's body is drawn once");
  add(byId("held"), "caption", { class: "note", style: "text-align: left" }, "Largest at the peak");
  for (const tensor of [...held, ...(rest ? [{ size: rest, name: "all the rest", type: "" }] : [])]) {
    const row = add(byId("held"), "tr", { class: "code" });
    add(row, "td", { class: "number" }, tensor.size);
    add(row, "td", { class: "wrap" }, tensor.name);
    add(row, "td", { class: "wrap" }, tensor.type);
  }
}

// Draws two dimensions, sharded ones first, with a tile for each distinct shard.
function showPlacement(tensor) {
  const svg = byId("placement");
  svg.replaceChildren();
  const sizes = new Map(plan.mesh);
  const parts = (dim) => (tensor.dims[dim] || []).reduce((n, [axis]) => n * sizes.get(axis), 1);
  const ranked = tensor.shape.map((_, dim) => dim).sort((a, b) => parts(b) - parts(a) || b - a);
  const [down, across] = ranked.slice(0, 2).sort((a, b) => a - b);
  // A tile's place along a dimension gives its devices' place along each axis that cuts it.
  const places = (dim, index) =>
    (tensor.dims[dim] || []).reduceRight(
      ([found, rest], [axis]) => [[`${axis}=${rest % sizes.get(axis)}`, ...found], Math.floor(rest / sizes.get(axis))],
      [[], index],
    )[0];
  const [rows, columns] = [parts(down), parts(across)];
  const width = 530 / columns, height = 275 / rows;
  const tiles = [];
  for (let number = 0; number < rows * columns; number++) {
    const [row, column] = [Math.floor(number / columns), number % columns];
    const box = { x: 28 + column * width, y: 22 + row * height, width, height };
    const paint = { fill: `hsl(${(210 + number * 47) % 360} 65% 82%)`, stroke: "white", "stroke-width": Math.min(1.5, height / 8, width / 8) };
    const place = [...places(down, row), ...places(across, column)].join(", ");
    const label = place ? `On the devices with ${place}` : "On every device";
    const tile = add(svg, "rect", { ...box, ...paint, role: "img", "aria-label": label, tabindex: number ? -1 : 0 });
    add(tile, "title", {}, label);
    tile.addEventListener("focus", () => (byId("shard").textContent = label));
    tile.addEventListener("keydown", (event) => {
      const step = { ArrowLeft: -1, ArrowRight: 1, ArrowUp: -columns, ArrowDown: columns }[event.key];
      if (!step) return;
      event.preventDefault();
      tiles[number + step]?.focus();
    });
    tiles.push(tile);
    if (height >= 12 && width >= 6 * place.length) {
      add(svg, "text", { class: "device", x: box.x + width / 2, y: box.y + height / 2 }, place);
    }
  }
  byId("shard").textContent = "";
  const describe = (dim) => {
    const cuts = tensor.dims[dim].map(([axis, runs]) => (runs > 1 ? `${axis}, in ${runs} runs` : axis));
    return `dimension ${dim}: ${tensor.shape[dim]}, ${cuts.length ? `over ${cuts.join(" then ")}` : "whole"}`;
  };
  if (down !== undefined) add(svg, "text", { transform: "translate(18 160) rotate(-90)", "text-anchor": "middle" }, describe(down));
  if (across !== undefined) add(svg, "text", { x: 293, y: 14, "text-anchor": "middle" }, describe(across));
  const used = new Set([...tensor.dims.flat().map(([axis]) => axis), ...tensor.partial]);
  const copies = plan.mesh.map(([axis]) => axis).filter((axis) => !used.has(axis));
  byId("caption").textContent = [
    `${tensor.size} on each device. A tile is a shard; its label says where on the mesh it lies.`,
    copies.length ? `Copied over ${copies.join(" and ")}.` : "",
    tensor.partial.length ? `A partial sum over ${tensor.partial.join(" and ")}.` : "",
    ...ranked.slice(2).filter((dim) => parts(dim) > 1).map((dim) => `Not drawn: ${describe(dim)}.`),
  ].join(" ");
}

function showTensors() {
  const select = byId("tensor");
  for (const tensor of plan.tensors) add(select, "option", {}, `${tensor.name}  ${tensor.type}`);
  select.onchange = () => plan.tensors.length && showPlacement(plan.tensors[select.selectedIndex]);
  select.onchange();
}

// An axis's name finds that axis, and a file with a line number that line. Other words match any text.
function matches(row, word) {
  const cell = (column) => row[column][1].toLowerCase();
  if (plan.mesh.some(([axis]) => String(axis).toLowerCase() === word)) return cell("axes").split(", ").includes(word);
  if (/:\d+$/.test(word)) return word[0] === ":" ? cell("line").endsWith(word) : `/${cell("line")}`.endsWith(`/${word}`);
  return ["kind", "line", "why"].some((column) => cell(column).includes(word));
}

// Each cell is [what it sorts by, what it shows].
function showCollectives() {
  const table = byId("collectives");
  const columns = ["exposed", "time", "kind", "axes", "each", "trips", "sent", "line", "why"];
  const numeric = new Set(["exposed", "time", "each", "trips", "sent"]);
  let order = { column: "exposed", sign: -1 };

  function draw() {
    const words = byId("search").value.toLowerCase().split(/\s+/);
    const rows = plan.collectives.filter((row) => words.every((word) => matches(row, word)));
    const compare = (a, b) => (numeric.has(order.column) ? a - b : a.localeCompare(b, "en", { numeric: true }));
    rows.sort((a, b) => order.sign * compare(a[order.column][0], b[order.column][0]));
    table.tBodies[0].replaceChildren();
    for (const row of rows) {
      const line = add(table.tBodies[0], "tr");
      for (const column of columns) {
        add(line, "td", { class: numeric.has(column) ? "number" : column === "why" ? "wrap" : "" }, row[column][1]);
      }
    }
    columns.forEach((column, i) => {
      const direction = order.sign < 0 ? "descending" : "ascending";
      table.tHead.rows[0].cells[i].setAttribute("aria-sort", column === order.column ? direction : "none");
    });
    const trips = (some) => some.reduce((sum, row) => sum + row.trips[0], 0);
    byId("count").textContent = `${trips(rows)} of ${trips(plan.collectives)} collectives, in ${rows.length} ${rows.length === 1 ? "row" : "rows"}`;
  }

  for (const column of columns) {
    const header = add(table.tHead.rows[0], "th", { class: numeric.has(column) ? "number" : "" });
    add(header, "button", {}, column);
    header.onclick = () => {
      order = { column, sign: order.column === column ? -order.sign : numeric.has(column) ? -1 : 1 };
      draw();
    };
  }
  byId("search").oninput = draw;
  draw();
}

function showSource() {
  const dearest = plan.files.flatMap((file) => file.lines).reduce((most, line) => Math.max(most, line.share), 1e-12);
  for (const file of plan.files) {
    add(byId("source"), "h3", {}, file.name);
    const table = add(add(byId("source"), "div", { class: "sideways" }), "table", { class: "code" });
    file.lines.forEach((line, i) => {
      const gap = i && line.number > file.lines[i - 1].number + 1;
      const row = add(table, "tr", { class: gap ? "gap" : "", style: `background: rgb(234 120 40 / ${(0.3 * line.share) / dearest})` });
      add(row, "td", { class: "line number" }, line.number);
      add(row, "td", { class: "text" }, line.text);
      add(row, "td", { class: "type" }, line.type);
      add(row, "td", { class: "number" }, line.time);
      add(row, "td", { class: "sent" }, line.sent.join("\n"));
    });
  }
}

showTotals();
showTimeline();
showPipeline();
showMemory();
showTensors();
showCollectives();
showSource();

// On going back, a browser may put the controls' old values in after the page has been drawn.
addEventListener("pageshow", () => setTimeout(() => (byId("tensor").onchange(), byId("search").oninput())));
