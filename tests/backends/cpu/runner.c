/* Runs one launch of KERNEL, as qemu.py describes it in a file. Its results are left in that file. */

#include <fcntl.h>
#include <stdint.h>
#include <sys/mman.h>
#include <unistd.h>

enum { ADDRESS_TAKEN = 75 };

struct launch {
    int64_t scratch, work, threads, block, count; /* the block is an offset in the file */
    struct {
        int64_t address, size, offset;
    } pages[];
};

void KERNEL(void *, int64_t, int64_t, void *);
void tegula_run(void *, void *, int64_t, int64_t);
extern int32_t tegula_threads;

int main(int count, char **arguments) {
    int file = open(arguments[1], O_RDWR);
    struct launch *launch = mmap(0, lseek(file, 0, SEEK_END), PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
    for (int i = 0; i < launch->count; i++) {
        void *wanted = (void *)launch->pages[i].address;
        int flags = MAP_SHARED | MAP_FIXED_NOREPLACE;
        if (mmap(wanted, launch->pages[i].size, PROT_READ | PROT_WRITE, flags, file, launch->pages[i].offset) != wanted)
            return ADDRESS_TAKEN;
    }
    tegula_threads = launch->threads;
    tegula_run(KERNEL, (char *)launch + launch->block, launch->scratch, launch->work);
    return 0;
}
