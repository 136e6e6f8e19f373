// Serves the built page on port 8000, or on the one that $PORT names.
import { serve } from "./site.js";

const port = Number(process.env.PORT ?? 8000);
try {
  console.log(`Open ${(await serve(port)).url}`);
} catch (error) {
  console.error(`Cannot serve on port ${port}: ${error.message}\nSet PORT to another, as in PORT=8001 npm start`);
  process.exit(1);
}
