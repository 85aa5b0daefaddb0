// Uses the console in headless Chromium as an operator would, and saves screenshots.
const assert = require("node:assert/strict");
const { execFileSync, execSync } = require("node:child_process");
const { chromium } = require("playwright-core");

const [scene, url, folder, program] = process.argv.slice(2);
const outgate = (words) => execFileSync(program, ["--state", "state", ...words.split(" ")]);
const MARKUP = "<img/src=x/onerror=alert(1)>";
const sees = (page, place, text) => page.locator(place, { hasText: text }).first().waitFor();
const tab = (page, name) => page.click(`nav a:has-text("${name}")`);
const rows = (page, count) => page.waitForFunction((count) => document.querySelectorAll("tbody tr").length === count, count);

// Each screen must hold only text from the sandbox, and fit a phone.
async function inspect(page, name) {
  assert.equal(await page.locator("main img, main script").count(), 0);
  assert.ok(!(await page.textContent("body")).includes("\u202e"), name);
  await page.screenshot({ path: `${folder}/console-${name}.png`, fullPage: true });
  await page.emulateMedia({ colorScheme: "dark" });
  await page.setViewportSize({ width: 375, height: 740 });
  assert.ok(await page.evaluate(() => document.documentElement.scrollWidth <= innerWidth), `${name} is wider than a phone`);
  await page.screenshot({ path: `${folder}/console-${name}-phone.png`, fullPage: true });
  await page.emulateMedia({ colorScheme: "light" });
  await page.setViewportSize({ width: 1280, height: 800 });
}

const scenes = {
  async jobs(page) {
    await rows(page, 2);
    assert.ok(!page.url().includes("token"));
    await sees(page, ".label", `${MARKUP}\\u{202e}=`);
    await inspect(page, "hostile-list");
    await page.selectOption("select", "closed");
    await rows(page, 1);
    await sees(page, "tbody", "other");
    await page.selectOption("select", "");

    // By the keyboard alone: filter, open, stop and resume.
    await page.keyboard.press("Escape");
    await page.keyboard.type("/team=evals");
    await page.locator("tbody", { hasNotText: "other" }).waitFor();
    for (const key of ["Escape", "j", "Enter"]) await page.keyboard.press(key);
    await sees(page, "#budgets", "1,000 of 4,000");
    await sees(page, "#refusals", "outgate allow ok.test:9999 --method POST --path /");
    await sees(page, "#refusals", "%3Cimg/src=x/onerror=alert(1)%3E");
    for (const key of ["Tab", "Enter"]) await page.keyboard.press(key);
    await sees(page, ".badge", "stopped");
    await page.keyboard.press("Enter");
    await sees(page, "#outcome", "Resumed box");
    outgate("sandbox mark box a-later-step");
    await sees(page, ".event:first-child", "a-later-step");
    await page.fill("input[type=search]", "held");
    await page.locator(".event:visible summary").first().click();
    await sees(page, ".event dd", MARKUP);
    await inspect(page, "hostile-sandbox");

    await tab(page, "Refusals");
    await sees(page, ".group", "port-not-allowed");
    await inspect(page, "hostile-refusals");

    await tab(page, "Approvals");
    await sees(page, "#waiting", "3");
    await sees(page, ".question pre", `${MARKUP}\\u{202e}`);
    await inspect(page, "hostile-approvals");
    const question = (text) => page.locator(".question", { hasText: text });
    assert.equal(await question("/held/").getByText("Always").count(), 0);
    await question("/held/").getByLabel("Note").fill("read it");
    for (const [target, answer] of [["/held/", "Allow once"], ["b.ok.test", "Always"], ["no.ok.test", "Deny"]]) {
      await question(target).getByText(answer).click();
      await question(target).waitFor({ state: "detached" });
    }
    await sees(page, "#answered", "at the consoleread it");
    await page.locator("#answered tr", { hasText: "/held/" }).getByText("Revoke").click();
    await sees(page, "#answered", "revoked");

    await tab(page, "Artifacts");
    await page.click("a:has-text('debug.log')");
    await sees(page, "#findings", "github");
    assert.ok(!(await page.textContent("body")).includes("q7Zr2LmX9vB4"));
    await page.getByLabel("Folder").fill(`${process.cwd()}/released`);
    await page.click("button:text-is('Release')");
    await sees(page, "#outcome.fail", "isn't clean");
    await page.click("button:text-is('Reject')");
    await sees(page, "#decisions", "reject");
    await tab(page, "Artifacts");
    await rows(page, 1);
    await page.click("a:has-text('onerror')");
    await sees(page, "#preview", "</pre><script>alert(1)</script>");
    await page.getByLabel("Folder").fill(`${process.cwd()}/released`);
    await page.click("button:text-is('Release')");
    await sees(page, "#decisions", "release");
    await inspect(page, "hostile-artifact");
  },

  async empty(page) {
    for (const [key, text] of [["2", "No request is waiting"], ["3", "No artifact"], ["4", "Nothing was refused"], ["1", "No sandbox yet"]]) {
      await page.keyboard.press(key);
      await sees(page, ".empty", text);
    }
    await inspect(page, "empty");
    await page.goto(url.replace(/#.*/, "#/sandboxes/absent"));
    await sees(page, "#trouble", "no sandbox absent");
    const stranger = await page.context().newPage();
    await stranger.goto(url.replace(/#.*/, ""));
    await sees(stranger, "#trouble", "no valid token");
    await page.bringToFront();
    await page.keyboard.press("1");
    process.kill(Number(process.env.CONSOLE_PID));
    await sees(page, "#trouble", "doesn't answer");
    await inspect(page, "error");
  },

  async many(page) {
    await sees(page, "#range", "1 to 50 of 10,000");
    const began = Date.now();
    await page.click("text=Older");
    await sees(page, "#range", "51 to 100 of 10,000");
    console.log(`a page took ${Date.now() - began} ms`);
    await page.fill("input", "task=t77");
    await sees(page, "#range", "1 to 1 of 1");
    await page.fill("input", "nothing");
    await sees(page, ".empty", "No sandbox matches");
  },

  async demo(page) {
    await rows(page, 4);
    await inspect(page, "sandboxes");
    await page.locator("tbody a").nth(1).click();
    await sees(page, "#artifacts", "fix.patch");
    await sees(page, "#budgets", "Tokens");
    const events = await page.locator(".event").count();
    await page.waitForFunction((events) => document.querySelectorAll(".event").length > events, events);
    await page.screenshot({ path: `${folder}/console.png` });
    await inspect(page, "sandbox");
    for (const [name, text] of [["Approvals", "news.test"], ["Refusals", "reqeusts"], ["Artifacts", "debug.log"]]) {
      await tab(page, name);
      await sees(page, "main", text);
      await inspect(page, name.toLowerCase());
    }
    await page.click("a:has-text('debug.log')");
    await sees(page, "#preview", "logging in");
    await inspect(page, "artifact");
  },
};

(async () => {
  const browser = await chromium.launch({ executablePath: execSync("command -v chromium").toString().trim(), args: ["--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"] });
  const page = await (await browser.newContext({ viewport: { width: 1280, height: 800 } })).newPage();
  const faults = [];
  page.on("dialog", (dialog) => faults.push(`a dialog: ${dialog.message()}`));
  page.on("pageerror", (error) => faults.push(error.message));
  page.on("console", (message) => message.text().includes("Content Security Policy") && faults.push(message.text()));
  page.on("request", (request) => new URL(request.url()).origin === new URL(url).origin || faults.push(request.url()));
  try {
    await page.goto(url);
    await scenes[scene](page);
    assert.deepEqual(faults, []);
  } catch (error) {
    console.error(faults, await page.innerText("body"));
    throw error;
  } finally {
    await browser.close();
  }
})();
