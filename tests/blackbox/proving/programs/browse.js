// Opens a page in headless Chromium, uses it as a reader would, and saves a screenshot.
const assert = require("node:assert/strict");
const { execSync } = require("node:child_process");
const { chromium } = require("playwright-core");

const [scene, file, folder] = process.argv.slice(2);
const count = async (page) => Number((await page.textContent("#shown")).split(" ")[0].replaceAll(",", ""));
const column = (page, number) => page.locator(`#rows .row span:nth-child(${number})`).allTextContents();

const scenes = {
  async report(page) {
    await page.screenshot({ path: `${folder}/report.png`, fullPage: true });
    const all = await count(page);
    await page.selectOption("#outcome", { label: "deny" });
    assert.deepEqual([...new Set(await column(page, 2))], ["deny"]);
    await page.selectOption("#step", { label: "solve" });
    await page.selectOption("#broker", { label: "dns-resolver" });
    assert.deepEqual(await column(page, 4), ["c2vjcmv0.no.test", "c2vjcmv0.no.test"]);
    await page.locator("#rows .row").first().click();
    assert.match(await page.textContent("#detail"), /step: solve[^]*fix: on the host, run/);

    await page.click("#refusals button:text('https://ok.test/paste')");
    assert.deepEqual(await column(page, 5), ["method-not-allowed", "method-not-allowed"]);
    await page.click("#clear");
    const box = await page.locator("#lanes").boundingBox();
    await page.mouse.move(box.x + box.width * 0.4, box.y + 80);
    await page.mouse.down();
    await page.mouse.move(box.x + box.width * 0.6, box.y + 80);
    await page.mouse.up();
    assert.ok((await count(page)) < all);
    await page.click("#clear");
    assert.equal(await count(page), all);
  },

  async large(page) {
    const all = await count(page);
    assert.ok(all > 100_000 && (await page.locator("#rows .row").count()) < 30);
    for (const place of ["#artifacts", "#approvals", ".facts", "#step", "#refusals"]) {
      const text = await page.textContent(place);
      assert.ok(text.includes(place === "#refusals" ? "The first 1000" : "<img src=x onerror=alert(1)>\\u{202e}"), place);
    }
    await page.locator("#list").evaluate((list) => (list.scrollTop = list.scrollHeight));
    await page.waitForSelector("#rows span:text-is('sandbox.close')");
    const began = Date.now();
    await page.fill("#search", "no.test/99999");
    assert.deepEqual(await column(page, 4), ["http://no.test/99999"]);
    console.log(`a search took ${Date.now() - began} ms`);
    await page.fill("#search", "onerror");
    assert.ok((await column(page, 4)).some((text) => text.startsWith("</script><img")));
    await page.click("#clear");
    await page.screenshot({ path: `${folder}/large.png` });
  },

  async review(page) {
    await page.screenshot({ path: `${folder}/review.png`, fullPage: true });
    assert.equal(await page.locator("table.controls").count(), 11);
    assert.match(await page.textContent("#verdict h2"), /non-sensitive work only/);
    assert.match(await page.textContent("[id='files.links']"), /<img src=x onerror/);
    await page.check("#hide-passes");
    assert.equal(await page.locator("[id='network.closed']").isVisible(), false);
    assert.equal(await page.locator("[id='boundary.escape']").isVisible(), true);
  },
};

(async () => {
  const executablePath = execSync("command -v chromium").toString().trim();
  const browser = await chromium.launch({ executablePath, args: ["--host-resolver-rules=MAP * ~NOTFOUND"] });
  const page = await browser.newPage({ viewport: { width: 1200, height: 900 } });
  const surprises = [];
  for (const kind of ["pageerror", "console", "dialog"]) page.on(kind, (event) => surprises.push(`${kind}: ${event.text?.() ?? event}`));
  page.on("request", (request) => request.url() === `file://${file}` || surprises.push(request.url()));
  const began = Date.now();
  await page.goto(`file://${file}`);
  console.log(`loading took ${Date.now() - began} ms`);
  await scenes[scene](page);
  assert.deepEqual([surprises, await page.locator("img").count()], [[], 0]);

  await page.setViewportSize({ width: 420, height: 900 });
  await page.emulateMedia({ colorScheme: "dark" });
  await page.screenshot({ path: `${folder}/${scene}-narrow.png` });
  assert.ok(await page.evaluate(() => document.documentElement.scrollWidth <= innerWidth), "it scrolls sideways");
  await browser.close();
})().catch((error) => {
  console.error(error);
  process.exit(1);
});
