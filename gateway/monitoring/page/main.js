import { startBurst } from "./burst.js";
import { startChat } from "./chat.js";
import { startKeyForm } from "./key.js";
import { poll, startMonitor } from "./monitor.js";
import { startSettings } from "./settings.js";

startKeyForm(poll);
startSettings();
startChat();
startBurst();
startMonitor();
