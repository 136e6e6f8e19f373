// Memory that shows stray accesses.
#include <sys/mman.h>

#include <algorithm>
#include <cstring>

#include "stand_in.h"

constexpr size_t PAGE = 4096;
constexpr unsigned char POISON = 0xff;

Guarded::Guarded(size_t bytes, bool meets_front) : bytes(bytes), room((bytes + PAGE - 1) / PAGE * PAGE) {
    void* mapped = mmap(nullptr, room + 2 * PAGE, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    pages = static_cast<unsigned char*>(mapped) + PAGE;
    if (mapped == MAP_FAILED || mprotect(pages, room, PROT_READ | PROT_WRITE)) die("the host has no room for %zu bytes", bytes);
    memset(pages, POISON, room);
    start = meets_front ? pages : pages + (room - bytes) / 16 * 16;
}

Guarded::~Guarded() {
    auto is_intact = [](unsigned char byte) { return byte == POISON; };
    if (!std::all_of(pages, start, is_intact) || !std::all_of(start + bytes, pages + room, is_intact)) {
        die("something wrote just outside %zu bytes of memory", bytes);
    }
    munmap(pages - PAGE, room + 2 * PAGE);
}
