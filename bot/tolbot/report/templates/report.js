"use strict";
const body = document.querySelector("tbody");
const rows = body ? [...body.rows] : [];
const headers = [...document.querySelectorAll("th")];
const words = new Intl.Collator(undefined, { numeric: true });

function sortBy(header) {
  const numeric = "number" in header.dataset;
  const before = header.getAttribute("aria-sort");
  // Numeric columns sort the largest first. The first column is the report's own order.
  const descending = before ? before === "ascending" : numeric && header.cellIndex > 0;
  const keyed = rows.map((row) => {
    const cell = row.cells[header.cellIndex];
    return [numeric ? cell.dataset.order : cell.textContent, row];
  });
  const compare = numeric ? (a, b) => (+a > +b) - (+a < +b) : words.compare;
  // Empty cells go last in either direction.
  keyed.sort(([a], [b]) => !a - !b || (descending ? compare(b, a) : compare(a, b)));
  body.replaceChildren();
  body.append(...keyed.map(([, row]) => row));
  headers.forEach((other) => other.removeAttribute("aria-sort"));
  header.setAttribute("aria-sort", descending ? "descending" : "ascending");
}

function filterBy(query) {
  const terms = query.toLowerCase().split(/\s+/);
  const wanted = new Set();
  for (const row of rows) {
    const text = [...row.cells].map((cell) => cell.textContent).join(" ").toLowerCase();
    row.hidden = !terms.every((term) => text.includes(term));
    if (!row.hidden) wanted.add(row.querySelector("a")?.hash);
  }
  document.querySelectorAll("section").forEach((card) => (card.hidden = !wanted.has(`#${card.id}`)));
  const shown = rows.filter((row) => !row.hidden).length;
  document.getElementById("shown").value = query ? `${shown} of ${rows.length}` : "";
}

if (body) {
  headers.forEach((header) => header.addEventListener("click", () => sortBy(header)));
  document.getElementById("filter").addEventListener("input", (event) => filterBy(event.target.value));
  document.getElementById("tools").hidden = false;
}
