/* QEMU's MPS2 board has far more of each. These are what the program is held to. */
MEMORY
{
    FLASH : ORIGIN = 0x00000000, LENGTH = 1024K
    RAM : ORIGIN = 0x20000000, LENGTH = 160K
}
