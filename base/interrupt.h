// Ctrl-C and SIGTERM, for the verbs that have a best answer so far to give.
#pragma once

namespace shardwright {

// From now on the first signal only sets Interrupted(). Another, a second or more later, ends the
// process as usual.
void CatchInterrupts();

// These are thread-safe.
bool CatchingInterrupts();
bool Interrupted();

}  // namespace shardwright
