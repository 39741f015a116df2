for (const block of document.querySelectorAll(".table")) {
  const body = block.querySelector("tbody");
  const headings = [...block.querySelectorAll("th")];

  headings.forEach((heading, column) => heading.addEventListener("click", () => {
    const isText = heading.classList.contains("text");
    const current = heading.getAttribute("aria-sort");
    const ascending = current ? current === "descending" : isText;
    const sign = ascending ? 1 : -1;
    const collator = new Intl.Collator(undefined, { numeric: true });
    // Undefined values go last, in either direction.
    const valueOf = (cell) => Number(cell.dataset.value ?? sign * Number.MAX_VALUE);
    const compare = (a, b) => (isText ? collator.compare(a.textContent, b.textContent) : valueOf(a) - valueOf(b));

    body.append(...[...body.rows].sort((a, b) => sign * compare(a.cells[column], b.cells[column])));
    headings.forEach((other) => other.removeAttribute("aria-sort"));
    heading.setAttribute("aria-sort", ascending ? "ascending" : "descending");
  }));

  block.querySelector("input")?.addEventListener("input", (event) => {
    const wanted = event.target.value.toLowerCase();
    for (const row of body.rows) {
      row.hidden = ![...row.querySelectorAll(".text")].some((cell) => cell.textContent.toLowerCase().includes(wanted));
    }
  });
}
