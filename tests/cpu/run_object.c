/* Runs an object file with no Python: ./run WEIGHTS SIZE... -- TENSOR...
   Every tensor file is mapped and shared, so results appear in their files. */
#include <fcntl.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

int64_t plan(int64_t *frame);
int64_t run(int64_t *frame);

static int64_t mapped(const char *path) {
    int file = open(path, O_RDWR);
    return (int64_t)mmap(0, lseek(file, 0, SEEK_END), PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
}

int main(int count, char **arguments) {
    int64_t *frame = calloc(FRAME_WORDS, 8), *slot = frame + SLOTS;
    int next = 2;
    frame[WEIGHTS] = mapped(arguments[1]);
    while (strcmp(arguments[next], "--")) *slot++ = atoll(arguments[next++]);
    while (++next < count) *slot++ = mapped(arguments[next]);
    frame[WORKSPACE] = (int64_t)aligned_alloc(64, plan(frame) + 64);
    plan(frame);
    return (int)run(frame);
}
