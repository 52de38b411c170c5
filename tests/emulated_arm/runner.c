// Calls functions for runner.py, under QEMU. Their code and their data are in that Python process.
//
// When a function touches a page that is not here, it is fetched and mapped at the same address. When the
// function returns, all such pages are sent back and unmapped.

#define _GNU_SOURCE
#include <dlfcn.h>
#include <pthread.h>
#include <signal.h>
#include <stdint.h>
#include <stdio.h>
#include <sys/mman.h>

enum { PAGE = 4096, MOST_PAGES = 1 << 20, DONE = -1 };

static char *pages[MOST_PAGES];
static int count;
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;

static void say(int64_t number) {
    fwrite(&number, sizeof number, 1, stdout);
    fflush(stdout);
}

static void fetch_page(int signal, siginfo_t *fault, void *context) {
    char *page = (char *)((intptr_t)fault->si_addr & -PAGE);
    pthread_mutex_lock(&lock);
    if (msync(page, PAGE, MS_ASYNC) != 0) {  // Otherwise another thread has fetched it meanwhile.
        say((intptr_t)page);
        // The page is filled elsewhere, so that no thread sees it empty.
        char *draft = mmap(0, PAGE, PROT_READ | PROT_WRITE | PROT_EXEC, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
        fread(draft, PAGE, 1, stdin);
        pages[count++] = mremap(draft, PAGE, PAGE, MREMAP_MAYMOVE | MREMAP_FIXED, page);
    }
    pthread_mutex_unlock(&lock);
}

// glibc's versions of these two use `dc zva`, with which QEMU 7.2 goes wrong on a page that is not here yet.
void *memset(void *target, int value, size_t size) {
    while (size) ((volatile char *)target)[--size] = value;
    return target;
}

void bzero(void *target, size_t size) { memset(target, 0, size); }

// Code for macOS calls this function of its C library.
void memset_pattern16(char *target, const char *pattern, size_t size) {
    while (size--) target[size] = pattern[size % 16];
}

int main(int argc, char **argv) {
    sigaction(SIGSEGV, &(struct sigaction){.sa_sigaction = fetch_page, .sa_flags = SA_SIGINFO}, 0);
    for (int at = 1; at < argc; at++) say((intptr_t)dlsym(RTLD_DEFAULT, argv[at]));

    struct { void (*function)(int64_t, int64_t, int64_t, int64_t); int64_t a, b, c, d; } call;
    while (fread(&call, sizeof call, 1, stdin)) {
        call.function(call.a, call.b, call.c, call.d);
        say(DONE);
        for (int at = 0; at < count; at++) {
            fwrite(pages[at], PAGE, 1, stdout);
            munmap(pages[at], PAGE);
        }
        fflush(stdout);
        count = 0;
    }
}
